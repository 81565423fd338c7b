"""Put a data set through a function from columns to columns, and lose nothing when interrupted."""
