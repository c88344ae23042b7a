"""A generator that transforms and recombines real images, and learns how much each class bears."""

from bda_jax.warps.distribution import Warps, learned_ranges
from bda_jax.warps.generator import warp_generator

__all__ = ["Warps", "learned_ranges", "warp_generator"]
