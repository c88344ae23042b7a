"""Factories that return an `Algorithm`: GMCEM and the paper's baselines."""

from bda_jax.algorithms.auxiliary_classifier import acgan
from bda_jax.algorithms.bayesian_augmentation import gmcem
from bda_jax.algorithms.flip_averaging import with_flip_averaging
from bda_jax.algorithms.missing_labels import with_missing_labels
from bda_jax.algorithms.mode_seeking import with_mode_seeking
from bda_jax.algorithms.outside_samples import with_outside_samples
from bda_jax.algorithms.sample_buffer import with_sample_buffer
from bda_jax.algorithms.supervised import plain
from bda_jax.algorithms.weight_averaging import with_weight_averaging

__all__ = [
    "acgan",
    "gmcem",
    "plain",
    "with_flip_averaging",
    "with_missing_labels",
    "with_mode_seeking",
    "with_outside_samples",
    "with_sample_buffer",
    "with_weight_averaging",
]
