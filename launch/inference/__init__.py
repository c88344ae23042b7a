"""The trained classifier: its probabilities, uncertainty, decisions, audit and suggestions."""
