"""Timings of runs: their sums, their files and their comparison."""
