"""Speed and memory beside GPflow and PyTorch. `python -m benchmarks --help` says how to run."""
