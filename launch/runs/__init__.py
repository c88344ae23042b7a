"""A run from its data to its result and report, whichever way it learns."""
