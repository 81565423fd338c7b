"""Operators that make tensors, or move their elements without changing them."""
