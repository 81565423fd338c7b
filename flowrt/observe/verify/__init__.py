"""Run a model two ways, name the first tensor on which they differ, and find what is at fault."""
