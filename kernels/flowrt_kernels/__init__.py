"""flowrt's kernels. They work on arrays, never on graphs, and are not a public API."""
