"""Exact, sparse variational and deep GPs, as immutable pytrees of unconstrained floats."""

from bda_jax.gp.classifier import conv_gp_classifier, parameter_labels
from bda_jax.gp.collapsed import CollapsedGP, SparsePosterior
from bda_jax.gp.deep import DeepGP, elbo
from bda_jax.gp.exact import ExactGP, ExactPosterior
from bda_jax.gp.grid import GridLayer, tick_grid
from bda_jax.gp.initialisation import choose_inducing_patches, warm_start
from bda_jax.gp.invariances import learn_invariances
from bda_jax.gp.layers import ConvLayer, SparseGP
from bda_jax.gp.likelihoods import Gaussian, Likelihood, Softmax
from bda_jax.gp.optimisation import Trace
from bda_jax.gp.variational import WhitenedGaussian
from bda_jax.gp.wide import Stacked, WideLayer
from bda_jax.gp.wrappers import as_classifier

__all__ = [
    "CollapsedGP",
    "ConvLayer",
    "DeepGP",
    "ExactGP",
    "ExactPosterior",
    "Gaussian",
    "GridLayer",
    "Likelihood",
    "Softmax",
    "SparseGP",
    "SparsePosterior",
    "Stacked",
    "Trace",
    "WhitenedGaussian",
    "WideLayer",
    "as_classifier",
    "choose_inducing_patches",
    "conv_gp_classifier",
    "elbo",
    "learn_invariances",
    "parameter_labels",
    "tick_grid",
    "warm_start",
]
