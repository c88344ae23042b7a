"""Bayesian data augmentation and deep convolutional Gaussian processes in JAX.

The interfaces are here. Import `algorithms`, `augmentations`, `gp`, `heads`, `kernels`,
`metrics`, `nets`, `optimizers` and `warps` by name.
"""

from bda_jax.interfaces import (
    Algorithm,
    Authenticator,
    Batch,
    Classifier,
    Generator,
    Learner,
    Partners,
    TrainState,
)

__all__ = [
    "Algorithm",
    "Authenticator",
    "Batch",
    "Classifier",
    "Generator",
    "Learner",
    "Partners",
    "TrainState",
]
