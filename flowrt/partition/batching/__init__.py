"""The proof that a graph keeps the rows of a batch separate."""
