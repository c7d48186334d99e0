"""A file for each architecture."""
