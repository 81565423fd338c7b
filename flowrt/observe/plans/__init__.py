"""Describe a plan for given sizes: its nodes, their shapes, and what became of the model's own."""
