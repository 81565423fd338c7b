"""The language that kernels are written in, and the way from it to cached machine code."""
