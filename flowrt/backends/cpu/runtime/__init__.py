"""What a compiled CPU partition is made of, and how it runs."""
