"""Draw a plan, folded until it can be read."""
