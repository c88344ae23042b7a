"""Any Flax Linen module as a `Classifier`, `Generator` or `Authenticator`.

A module is told whether it is training through any of `train`, `training`, `is_training`,
`deterministic` and `use_running_average` that it takes. Its `nn.Dropout` and `nn.BatchNorm` layers
respect the per-image keys and the mask; give a wrapper the algorithm's `axis_name`, so that batch
statistics cover all devices, or none, so that each device has its own.
"""

import inspect
from functools import partial
from typing import Any, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from bda_jax._core.parallel import fold_keys
from bda_jax.interfaces import (
    Authenticator,
    Batch,
    Classifier,
    Generator,
    Images,
    Keys,
    LabelProbs,
    Labels,
    Mask,
    ModelState,
    Params,
    Scalar,
)
from bda_jax.nets import layer_inputs
from bda_jax.nets.batch_layers import per_image_layers

_Inputs: TypeAlias = Float[Array, "B *features"]
"""Images, or what a backbone makes of them."""


def _accepted(module: nn.Module, train: bool, **keywords: Any) -> dict[str, Any]:
    keywords |= dict.fromkeys(("train", "training", "is_training"), train)
    keywords |= dict.fromkeys(("deterministic", "use_running_average"), not train)
    parameters = inspect.signature(module.__call__).parameters
    return {name: value for name, value in keywords.items() if name in parameters}


def _init(
    module: nn.Module, key: PRNGKeyArray, *inputs: ArrayLike, **keywords: Any
) -> tuple[Params, ModelState]:
    keywords = _accepted(module, train=True, **keywords)
    state = dict(jax.jit(lambda key, *inputs: module.init(key, *inputs, **keywords))(key, *inputs))
    return state.pop("params"), state


def _apply(
    module: nn.Module,
    params: Params,
    state: ModelState,
    keys: Keys,
    *inputs: Array,
    **keywords: Any,
) -> tuple[Array, ModelState]:
    outputs, state = module.apply(
        {"params": params, **state},
        *inputs,
        **_accepted(module, **keywords),
        rngs={"dropout": keys[0]},
        mutable=list(state),
    )
    return outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32)), state


def as_classifier(
    module: nn.Module,
    *,
    l2_penalty: float = 0.0,
    dropout_samples: int = 0,
    axis_name: str | None = None,
) -> Classifier:
    """Wrap a Flax `module(images) -> logits[B, K]` as a `Classifier`.

    A module without batch normalisation may say so with the attribute `has_batch_statistics =
    False`. Its dropout then stays on in `Algorithm.objective`.

    Args:
        l2_penalty: The penalty is this times the sum of squares of the layers' kernels. An L2 of
            1e-4 on the mean loss is `l2_penalty = 1e-4 * num_train`.
        dropout_samples: If not 0, dropout stays on outside training, for this many samples.
    """

    def init(key: PRNGKeyArray, images: _Inputs) -> tuple[Params, ModelState]:
        return _init(module, key, images)

    def apply(
        params: Params, state: ModelState, keys: Keys, images: _Inputs, mask: Mask, train: bool
    ) -> tuple[Float[Array, "S B K"], ModelState]:
        def run(keys: Keys) -> tuple[Float[Array, "B K"], ModelState]:
            with per_image_layers(keys, mask, axis_name, always_drop=dropout_samples > 0):
                logits, new_state = _apply(module, params, state, keys, images, train=train)
            if logits.ndim != 2:
                raise ValueError(f"expected the module to give logits [B, K], given {logits.shape}")
            return logits, new_state

        if dropout_samples and not train:
            # The layers before the first dropout do not depend on the sample, and run once.
            draw = jax.vmap(lambda sample: run(fold_keys(keys, sample))[0])
            return draw(jnp.arange(dropout_samples)), state
        logits, new_state = run(keys)
        return logits[None], new_state

    def penalty(params: Params) -> Scalar:
        if not l2_penalty:
            return jnp.zeros((), jnp.float32)
        named = [leaf for path, leaf in flatten_dict(params).items() if path[-1] == "kernel"]
        kernels = [leaf for leaf in nn.unbox(named) if hasattr(leaf, "shape")]  # Not a GP's kernel.
        return l2_penalty * jnp.sum(jnp.array([jnp.square(kernel).sum() for kernel in kernels]))

    def features(
        params: Params, state: ModelState, keys: Keys, images: _Inputs
    ) -> Float[Array, "B D"]:
        state, mask = {**state, layer_inputs.COLLECTION: {}}, jnp.ones(len(images), bool)
        with per_image_layers(keys, mask, axis_name), layer_inputs.recording(len(images)):
            logits, state = _apply(module, params, state, keys, images, train=False)
        return layer_inputs.last(state[layer_inputs.COLLECTION], logits)

    has_statistics = getattr(module, "has_batch_statistics", True)
    return Classifier(init, apply, penalty, has_batch_statistics=has_statistics, features=features)


def as_generator(
    module: nn.Module, num_classes: int, *, noise_size: int = 100, axis_name: str | None = None
) -> Generator:
    """Wrap a Flax `module(noise[B, noise_size], labels) -> images` as a `Generator`.

    The noise is standard normal, and the images must lie in [-1, 1].
    """

    def init(key: PRNGKeyArray, real_batch: Batch) -> tuple[Params, ModelState]:
        return _init(module, key, jnp.zeros((1, noise_size)), real_batch.labels[:1])

    def apply(
        train: bool,
        params: Params,
        state: ModelState,
        keys: Keys,
        labels: Labels,
        real_batch: Batch,
    ) -> tuple[Images, LabelProbs, Scalar, ModelState]:
        dtype = real_batch.images.dtype
        noise = jax.vmap(lambda key: jax.random.normal(key, (noise_size,), dtype))(
            fold_keys(keys, 0)
        )
        with per_image_layers(fold_keys(keys, 1), real_batch.mask, axis_name):
            images, state = _apply(module, params, state, keys, noise, labels, train=train)
        return images, jax.nn.one_hot(labels, num_classes, dtype=dtype), jnp.zeros((), dtype), state

    return Generator(init, partial(apply, True), partial(apply, False), needs_images=False)


def as_authenticator(module: nn.Module, *, axis_name: str | None = None) -> Authenticator:
    """Wrap a Flax `module(images) -> logits[B]` or `[B, 1]` as an `Authenticator`.

    The module is also given `labels=` if it takes them.
    """

    def init(key: PRNGKeyArray, images: Images, labels: Labels) -> tuple[Params, ModelState]:
        return _init(module, key, images[:1], labels=labels[:1])

    def apply(
        params: Params, state: ModelState, keys: Keys, images: Images, labels: Labels, mask: Mask
    ) -> tuple[Float[Array, " B"], ModelState]:
        with per_image_layers(keys, mask, axis_name):
            logits, state = _apply(module, params, state, keys, images, labels=labels, train=True)
        if logits.size != len(images):
            raise ValueError(f"expected the module to give logits [B], given {logits.shape}")
        return logits.reshape(len(images)), state

    return Authenticator(init, apply)
