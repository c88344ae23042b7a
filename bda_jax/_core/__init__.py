"""What the library's packages share: losses, collectives, groups and argument checks."""
