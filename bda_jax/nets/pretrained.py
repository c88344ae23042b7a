"""Published weights as a Flax module and its variables."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from bda_jax.interfaces import Params
from bda_jax.nets import dinov2, siglip
from bda_jax.nets.timm_resnet import from_timm
from bda_jax.nets.tokens import IMAGENET, PixelStatistics

_FAMILIES = {
    "dinov2": dinov2.from_transformers,
    "dinov2_with_registers": dinov2.from_transformers,
    "siglip": siglip.from_transformers,
    "resnet18": lambda _, arrays, dtype: from_timm(arrays, dtype),
}


def load_pretrained(
    config: Mapping[str, Any],
    arrays: Mapping[str, np.ndarray],
    dtype: DTypeLike | None = None,
    preprocessor: Mapping[str, Any] | None = None,
) -> tuple[nn.Module, Params]:
    """Build a pretrained backbone's Flax module and variables.

    DINOv2, SigLIP or timm's ResNet18, from the contents of config.json and model.safetensors.

    `module.apply(variables, images)` takes grey or colour images in [-1, 1], and gives each
    layer's `Tokens`, first to last. `dtype` is that of its products' factors; the variables are
    float32. `preprocessor` is the model's preprocessor_config.json, if it has one.
    """
    module, variables = on_host(config, arrays, dtype, preprocessor)
    return module, jax.tree.map(jnp.asarray, variables)


def family(config: Mapping[str, Any]) -> str:
    """Return the type of model that config.json names. An unknown one raises a ValueError."""
    kind = config.get("model_type") or config.get("architecture")
    if not isinstance(kind, str) or kind not in _FAMILIES:
        raise ValueError(f"expected DINOv2, SigLIP or timm's resnet18, given the type {kind!r}")
    return kind


def on_host(
    config: Mapping[str, Any],
    arrays: Mapping[str, np.ndarray],
    dtype: DTypeLike | None = None,
    preprocessor: Mapping[str, Any] | None = None,
) -> tuple[nn.Module, Params]:
    """`load_pretrained`, with NumPy arrays for variables."""
    kind = family(config)
    arrays = {name: np.asarray(array, np.float32) for name, array in arrays.items()}
    try:
        module, variables = _FAMILIES[kind](config, arrays, dtype)
    except KeyError as error:
        raise ValueError(f"expected a whole {kind} model, given one without {error}") from None
    return module.clone(statistics=pixel_statistics(config, preprocessor or {})), variables


def pixel_statistics(config: Mapping[str, Any], preprocessor: Mapping[str, Any]) -> PixelStatistics:
    """The model's own, from timm's config or from a preprocessor, or else its family's."""
    usual = siglip.STATISTICS if config.get("model_type") == "siglip" else IMAGENET
    timm = config.get("pretrained_cfg", config)
    mean = preprocessor.get("image_mean", timm.get("mean", usual.mean))
    deviation = preprocessor.get("image_std", timm.get("std", usual.deviation))
    if not preprocessor.get("do_normalize", True):
        mean, deviation = 0, 1
    return PixelStatistics.of(mean, deviation)
