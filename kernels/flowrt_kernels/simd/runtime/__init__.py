"""Record kernel calls for a set of shapes, plan their memory, and play them on threads."""
