"""Bayesian data augmentation and deep convolutional Gaussian processes in JAX."""
