"""Operators with subgraphs, and those on sequences and optionals."""
