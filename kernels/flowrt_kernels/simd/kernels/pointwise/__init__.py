"""Arithmetic on each element by itself."""
