"""Reductions, normalizations and Softmax."""
