"""The page of `launch.label`: the labels on disk, the models behind it, and its server."""
