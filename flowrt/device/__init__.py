"""What a device must offer to flowrt, and what flowrt gives it in return."""
