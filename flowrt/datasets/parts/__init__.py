"""Results as a folder of parts, or a Zarr store, that the tasks write themselves."""
