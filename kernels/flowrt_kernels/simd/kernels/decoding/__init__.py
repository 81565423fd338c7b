"""A decoder's attention: its key-value cache, its rotary embedding, and its masks."""
