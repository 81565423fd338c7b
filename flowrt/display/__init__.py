"""Text, quantities and pictures for people to read. Back ends and `observe` both use it."""
