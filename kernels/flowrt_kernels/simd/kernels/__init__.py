"""The vector kernels and their launchers, by family."""
