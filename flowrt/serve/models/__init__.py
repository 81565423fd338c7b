"""Sessions and pipelines, each in the one form that the routes use."""
