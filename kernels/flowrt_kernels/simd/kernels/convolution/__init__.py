"""Convolution. `conv` chooses among the methods in the other modules."""
