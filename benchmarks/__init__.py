"""The measurements behind the manual's tables. README.md in this folder says how to run them."""
