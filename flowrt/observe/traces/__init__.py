"""Aggregates the timings of runs, writes them to files and compares them with a baseline."""
