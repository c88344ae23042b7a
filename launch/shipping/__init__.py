"""A model as one file, which runs without this package."""
