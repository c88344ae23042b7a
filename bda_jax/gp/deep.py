"""Stacks of layers, and the ELBO."""

import contextlib
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Key, PRNGKeyArray

from bda_jax._core.parallel import as_typed
from bda_jax.gp.layers import ConvLayer, SparseGP
from bda_jax.gp.likelihoods import Likelihood
from bda_jax.gp.sampling import antithetic_samples, check_keys
from bda_jax.kernels.pytree import PyTree


class DeepGP(PyTree):
    """A stack of GP layers, f = f_L(... f_1(x)), for doubly stochastic variational inference.

    The hidden layers are sampled, and given a path through them the last layer, a `SparseGP`, is
    Gaussian. One layer alone is a shallow GP. A result depends on its own input and key only.
    """

    layers: tuple[ConvLayer | SparseGP, ...]

    def __init__(self, layers: Sequence[ConvLayer | SparseGP]) -> None:
        self.layers = tuple(layers)
        if not self.layers or not isinstance(self.layers[-1], SparseGP):
            names = [type(layer).__name__ for layer in self.layers]
            raise ValueError(f"expected layers that end in a SparseGP, given {names}")

    def kl(self) -> Float[Array, ""]:
        """The sum of the layers' KL terms."""
        return jnp.sum(jnp.stack([layer.kl() for layer in self.layers]))

    def predict(
        self, keys: Key[Array, " N"], x: ArrayLike, *, num_paths: int = 1
    ) -> tuple[Float[Array, "S N K"], Float[Array, "S N K"]]:
        """The last layer's mean and variance on each of S paths; S = 1 without hidden layers."""
        return self._on_paths(self.layers[-1].predict, keys, x, num_paths)

    def patch_responses(
        self, keys: Key[Array, " N"], x: ArrayLike, *, num_paths: int = 1
    ) -> Float[Array, "N rows cols K"]:
        """The last layer's patch responses, averaged over the paths that `predict` takes."""
        last = cast(SparseGP, self.layers[-1])
        return self._on_paths(last.patch_responses, keys, x, num_paths).mean(0)

    def sample(
        self, keys: Key[Array, " N"], x: ArrayLike, num_samples: int = 1, *, num_paths: int = 1
    ) -> Float[Array, "S N K"]:
        """`num_samples` draws of each input's outputs, divided among `num_paths` paths.

        A path's draws come in antithetic pairs, so they are not independent.
        """
        if len(self.layers) > 1 and num_paths > 0 and num_samples % num_paths:
            raise ValueError(
                f"expected a number of samples that {num_paths} paths divide, given {num_samples}"
            )
        mean, variance = self.predict(keys, x, num_paths=num_paths)

        def draw(key: PRNGKeyArray, mean: Array, variance: Array) -> Array:
            key = jax.random.fold_in(key, len(self.layers))
            return antithetic_samples(key, mean, variance, num_samples // len(mean))

        return jax.lax.collapse(jax.vmap(draw, (0, 1, 1), 2)(keys, mean, variance), 0, 2)

    def with_full_covariance(self, full_covariance: bool = True) -> "DeepGP":
        """The same model, with its convolutional layers sampled jointly or marginally."""
        return DeepGP(
            [
                layer.replace(full_covariance=full_covariance)
                if isinstance(layer, ConvLayer)
                else layer
                for layer in self.layers
            ]
        )

    def _on_paths(
        self, function: Callable[[ArrayLike], Any], keys: Array, x: ArrayLike, num_paths: int
    ) -> Any:
        """`function` of the last layer's inputs, as [S, N, ...] for S sampled paths."""
        check_keys(keys, x)
        if keys.ndim != 1 or num_paths < 1:
            raise ValueError(
                f"expected keys [N] and at least one path, given {keys.shape} and {num_paths}"
            )
        shape = (num_paths if len(self.layers) > 1 else 1, len(keys))
        for number, layer in enumerate(self.layers[:-1], 1):
            path_keys = _path_keys(keys, number, num_paths)
            with naming_layer(number):
                # The first layer's input, and so its moments, are the same on every path.
                x = layer.sample(path_keys if number == 1 else path_keys.ravel(), x)
            x = jax.lax.collapse(x, 0, 2) if number == 1 else x
        with naming_layer(len(self.layers)):
            return jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[1:]), function(x))


def elbo(
    model: DeepGP | SparseGP,
    likelihood: Likelihood,
    key: PRNGKeyArray,
    x: ArrayLike,
    y: ArrayLike,
    *,
    num_data: ArrayLike | None = None,
    num_paths: int = 1,
    samples_per_path: int = 16,
) -> Float[Array, ""]:
    """Return an unbiased estimate of the evidence lower bound, sum_n E_q log p(y_n | f_n) - KL.

    The sum is scaled to `num_data` examples, by default the batch size. `samples_per_path` draws
    on each of `num_paths` paths serve a likelihood that has no closed form. It is a bound
    only if hidden convolutional layers have `full_covariance`.
    """
    model, count = as_deep(model), len(jnp.atleast_1d(x))
    if count == 0:
        raise ValueError(f"expected at least one example, given an empty batch {jnp.shape(x)}")
    if isinstance(num_data, numbers.Real) and not num_data > 0:
        raise ValueError(f"expected a positive num_data, given {num_data}")
    path_key, likelihood_key = jax.random.split(key)
    keys = jax.random.split(as_typed(path_key), count)
    mean, variance = model.predict(keys, x, num_paths=num_paths)
    expected = jax.vmap(lambda k, m, v: likelihood.expected_log_prob(k, m, v, y, samples_per_path))(
        jax.random.split(likelihood_key, len(mean)), mean, variance
    )
    return (count if num_data is None else num_data) * expected.mean() - model.kl()


def as_deep(model: object) -> DeepGP:
    """A `SparseGP` as a stack of one layer."""
    if not isinstance(model, SparseGP | DeepGP):
        raise ValueError(f"expected a SparseGP or a DeepGP, given {type(model).__name__}")
    return model if isinstance(model, DeepGP) else DeepGP([model])


@contextlib.contextmanager
def naming_layer(number: int) -> Iterator[None]:
    """Starts a ValueError's message with the layer, counted from 1."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"layer {number}: {error}") from error


def _path_keys(keys: Key[Array, " N"], layer_number: int, num_paths: int) -> Key[Array, "S N"]:
    def split(key: PRNGKeyArray) -> Array:
        return jax.random.split(jax.random.fold_in(key, layer_number), num_paths)

    return jax.vmap(split, out_axes=1)(keys)
