"""Time flowrt beside other runtimes."""
