"""Gradient steps: the compiled model, and the loop."""
