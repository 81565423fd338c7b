"""Copies of elements of any type."""
