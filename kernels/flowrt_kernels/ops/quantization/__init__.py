"""Operators that make, read or multiply quantized values."""
