"""Our deep convolutional GP written the usual way: no tiles, and dense factors of q(u)."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from bda_jax import Classifier, gp
from bda_jax.gp.layers import standard_normal
from launch.configs import GPConfig, Task

Layer = dict[str, Any]


def dense(layer: gp.ConvLayer | gp.SparseGP) -> Layer:
    """A layer of ours, with the same kernel's values."""
    return {
        "kernel": layer.kernel,
        "inducing": layer.inducing,
        "mean": layer.q.mean,
        "factor": layer.q.factor,
    }


def _rbf(base: Any, a: Float[Array, "*N A D"], b: Float[Array, "*N B D"]) -> Array:
    a, b = a / base.lengthscale, b / base.lengthscale
    products = jnp.matmul(a, b.mT, precision="highest")
    halves = (a * a).sum(-1)[..., None] / 2 + (b * b).sum(-1)[..., None, :] / 2
    return base.variance * jnp.exp(products - halves)


def moments(layer: Layer, x: Float[Array, "N H W C"]) -> tuple[Array, Array]:
    """The mean and the variance of a hidden layer's maps, or of the output layer's logits."""
    kernel, z = layer["kernel"], layer["inducing"]
    patches, grid = kernel.geometry.extract(x), kernel.geometry.grid_shape(x.shape[1:3])
    kuu = _rbf(kernel.base, z.patches, z.patches)
    kuf = _rbf(kernel.base, z.patches, patches.reshape(-1, patches.shape[2]))
    is_hidden = not hasattr(kernel, "weights")
    if is_hidden:
        kff = kernel.base.variance
    else:
        weights = kernel.weights.ravel() / kernel.weights.size
        to_inducing, between = weights[None], weights[:, None] * weights
        if kernel.location is not None:
            places = jnp.asarray(kernel.geometry.locations(x.shape[1:3]), x.dtype)
            kuu *= kernel.location(z.locations, z.locations)
            to_inducing *= kernel.location(z.locations, places)
            between *= kernel.location(places, places)
        kuf = (kuf.reshape(len(kuu), len(x), -1) * to_inducing[:, None]).sum(2)
        kff = (_rbf(kernel.base, patches, patches) * between).sum((1, 2))
    a = solve_triangular(jnp.linalg.cholesky(kuu * (1 + 1e-4 * jnp.eye(len(kuu)))), kuf, lower=True)
    projected = jnp.tril(layer["factor"]).mT.reshape(-1, len(a)) @ a
    variance = (kff - (a * a).sum(0) + (projected**2).reshape(-1, *a.shape).sum(1)).T
    mean = jnp.matmul(a.T, layer["mean"], precision="highest")
    if not is_hidden:
        return mean, variance
    centres = patches.reshape(len(mean), -1, x.shape[3])
    mean = mean.at[:, : x.shape[3]].add(centres[:, centres.shape[1] // 2])
    return mean.reshape(len(x), *grid, -1), variance.reshape(len(x), *grid, -1)


def kl(layers: list[Layer]) -> Float[Array, ""]:
    total = jnp.zeros(())
    for layer in layers:
        mean, factor = layer["mean"], jnp.tril(layer["factor"])
        log_det = jnp.log(jnp.abs(jnp.diagonal(factor, axis1=1, axis2=2))).sum()
        total += ((mean**2).sum() + (factor**2).sum() - mean.size) / 2 - log_det
    return total


@dataclasses.dataclass(frozen=True, kw_only=True)
class WholeTensorConfig(GPConfig):
    def make_classifier(self, task: Task, num_outputs: int) -> Classifier:
        ours = super().make_classifier(task, num_outputs)

        def init(key: Array, images: Array) -> tuple[list[Layer], dict]:
            return [dense(layer) for layer in ours.init(key, images)[0].layers], {}

        def apply(layers: list[Layer], state: dict, keys: Array, images: Array, *_: Any) -> Any:
            x = (images + 1) / 2
            for number, layer in enumerate(layers, 1):
                mean, variance = moments(layer, x)
                shape = (16, *mean.shape) if number == len(layers) else mean.shape
                noise = standard_normal(jax.random.fold_in(keys[0], number), shape, x.dtype)
                x = mean + jnp.sqrt(jnp.maximum(variance, 1e-12)) * noise
            return x, state

        return Classifier(init, apply, kl)

    def make_optimizer(self, task: Task) -> optax.GradientTransformation:
        return optax.adam(self.factor_rate)
