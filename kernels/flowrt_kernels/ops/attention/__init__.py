"""The standard's attention operators, and the arithmetic that all attention shares."""
