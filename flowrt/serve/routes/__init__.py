"""The protocols. Each module turns requests into calls of a served model."""
