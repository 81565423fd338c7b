"""Rewrites that only suit the CPU. They run after nodes have been given to it."""
