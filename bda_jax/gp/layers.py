"""Sparse variational GPs, alone or as the layers of a deep model."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, ArrayLike, Float, Key, PRNGKeyArray

from bda_jax.gp.linalg import DEFAULT_JITTER, cholesky, whiten, whiten_with, whitener, with_jitter
from bda_jax.gp.responses import patch_responses
from bda_jax.gp.sampling import check_keys, for_each_key, standard_deviation, standard_normal
from bda_jax.gp.variational import WhitenedGaussian
from bda_jax.kernels import InducingPatches, Kernel, PatchResponse
from bda_jax.kernels.distances import matmul
from bda_jax.kernels.patches import as_images
from bda_jax.kernels.pytree import PyTree, as_float, static
from bda_jax.kernels.tiles import apply_in_tiles, map_in_tiles, vary_together

# A hidden layer's cost is its K x M x N x P entries of S^T A. Up to this many are kept for the
# backward pass, which saves a quarter of the arithmetic. More are recomputed, a tile at a time.
_KEPT_ENTRIES = 2**27
_CPU_TILE_SIZE = 9 * 2**20


class Layer(PyTree):
    """K independent GPs that share a kernel and inducing inputs, with a whitened q(u).

    `jitter` is relative: Kuu's diagonal is multiplied by 1 + jitter.
    """

    kernel: Any
    inducing: Any
    q: WhitenedGaussian
    jitter: float = static()

    def __init__(
        self,
        kernel: Kernel,
        inducing: Any,
        num_outputs: int,
        q: WhitenedGaussian | None,
        jitter: float,
    ) -> None:
        if num_outputs < 1:
            raise ValueError(f"expected at least one output, given {num_outputs}")
        if not jitter >= 0:
            raise ValueError(f"expected a jitter of zero or more, given {jitter}")
        self.kernel = kernel
        self.inducing = jax.tree.map(as_float, inducing)
        self.jitter = float(jitter)
        kuu = jax.eval_shape(lambda k, z: k.kuu(z), kernel, self.inducing)
        shape = (kuu.shape[0], num_outputs)
        self.q = WhitenedGaussian(jnp.zeros(shape, kuu.dtype)) if q is None else q
        if self.q.mean.shape != shape:
            raise ValueError(f"expected q with a mean of shape {shape}, given {self.q.mean.shape}")

    @property
    def num_outputs(self) -> int:
        return self.q.mean.shape[1]

    def kl(self) -> Float[Array, ""]:
        """KL(q(u) || p(u)), summed over the outputs."""
        return self.q.kl()

    def predict(self, x: ArrayLike) -> tuple[Array, Array]:
        """The mean and the variance of each output at each input."""
        raise NotImplementedError(f"{type(self).__name__} must define predict(self, x)")

    def sample(self, keys: Key[Array, "*S N"], x: ArrayLike) -> Array:
        """One draw from the marginals for each key. The last axis of `keys` runs over `x`."""
        check_keys(keys, x)
        mean, variance = self.predict(x)
        noise = for_each_key(lambda key: standard_normal(key, mean.shape[1:], mean.dtype), keys)
        return mean + standard_deviation(variance) * noise

    def _whiten(self, kuf: Float[Array, "M N"]) -> Float[Array, "M N"]:
        kuu = self._kuu()
        dtype = jnp.result_type(kuu, kuf)
        return whiten(kuu.astype(dtype), kuf.astype(dtype))

    def _kuu(self) -> Float[Array, "M M"]:
        kuu = self.kernel.kuu(self.inducing)
        return with_jitter(kuu, self.jitter * jnp.diagonal(kuu))

    def _residual_factor(self, prior: Float[Array, "N N"], whitened: Array) -> Float[Array, "N N"]:
        """A factor of Kff - A^T A, the covariance given u, which all outputs share."""
        residual = prior - matmul(whitened.T, whitened)
        return cholesky(with_jitter(residual, self.jitter * jnp.diagonal(prior)))

    def _joint_draw(self, key: PRNGKeyArray, whitened: Array, residual_factor: Array) -> Array:
        """Draws u and then f given u, which takes one factorisation instead of one per output."""
        (size, count), outputs = whitened.shape, self.q.mean.shape[1]
        noise = standard_normal(key, (size + count, outputs), whitened.dtype)
        conditional_mean = matmul(whitened.T, self.q.transform(noise[:size]))
        return conditional_mean + matmul(residual_factor, noise[size:])


class SparseGP(Layer):
    """A sparse variational GP with `num_outputs` outputs, trained by gradient steps on `elbo`.

    Its prior mean is zero. The distribution q(u) of its inducing variables starts at the prior, or
    at a `WhitenedGaussian` that is given as `q`.

    With A = L^-1 Kuf and L L^T = Kuu, output k has mean A^T m_k and covariance
    Kff - A^T A + A^T S_k S_k^T A. `inducing` is whatever the kernel's `kuu` takes.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from bda_jax import gp, kernels
        >>> x, labels = jnp.array([[-1.0], [0.0], [1.0]]), jnp.array([0, 0, 1])
        >>> model = gp.SparseGP(kernels.RBF(), inducing=x[:2], num_outputs=2)
        >>> gradient = jax.jit(jax.grad(gp.elbo))(model, gp.Softmax(), jax.random.key(0), x, labels)
        >>> type(gradient).__name__  # The gradient has the model's structure, as Optax needs.
        'SparseGP'
    """

    def __init__(
        self,
        kernel: Kernel,
        inducing: Any,
        num_outputs: int = 1,
        *,
        q: WhitenedGaussian | None = None,
        jitter: float = DEFAULT_JITTER,
    ) -> None:
        if not kernel._is_single_output:
            raise ValueError(
                "expected a kernel with one output per input, given one with an output per patch, "
                "which belongs in a ConvLayer"
            )
        super().__init__(kernel, inducing, num_outputs, q, jitter)

    def predict(self, x: ArrayLike) -> tuple[Float[Array, "N K"], Float[Array, "N K"]]:
        return self.q.marginals(self._whitened(x), self.kernel.diag(x))

    def predict_joint(self, x: ArrayLike) -> tuple[Float[Array, "N K"], Float[Array, "K N N"]]:
        """The mean, and each output's covariance between the inputs."""
        return self.q.joint(self._whitened(x), self.kernel.gram(x))

    def sample_joint(
        self, key: PRNGKeyArray, x: ArrayLike, num_samples: int = 1
    ) -> Float[Array, "S N K"]:
        """Draws of the functions, correlated between the inputs."""
        whitened = self._whitened(x)
        factor = self._residual_factor(self.kernel.gram(x), whitened)
        keys = jax.random.split(key, num_samples)
        return jax.vmap(lambda key: self._joint_draw(key, whitened, factor))(keys)

    def patch_responses(self, x: ArrayLike) -> Float[Array, "N rows cols K"]:
        """The mean of g at each patch. Its weighted mean over patches is the predictive mean."""
        alpha = solve_triangular(cholesky(self._kuu()), self.q.mean, trans="T", lower=True)
        return patch_responses(self.kernel, self.inducing, alpha, x, is_inducing=True)

    def _whitened(self, x: ArrayLike) -> Float[Array, "M N"]:
        return self._whiten(self.kernel.kuf(self.inducing, x))


class ConvLayer(Layer):
    """A deep GP's hidden layer, which turns images into feature maps.

    Images [N, H, W, C] to maps [N, rows, cols, K]: f_k(x)[p] = centre(x[p])_k + g_k(x[p]).

    The mean function copies channel c of a patch's centre pixel to map c, and leaves further maps
    at zero. With more channels than maps, map k is the mean of channels k, k + K, ...

    `sample` draws each patch's value independently or, with `full_covariance`, jointly within an
    image. Images are independent either way.

    For the backward pass, it keeps up to 2^27 products with q(u)'s factors (maps x inducing patches
    x the batch's patches, 512 MB). Beyond that, it recomputes them in tiles.
    """

    full_covariance: bool = static()

    def __init__(
        self,
        kernel: PatchResponse,
        inducing: InducingPatches,
        num_maps: int,
        *,
        full_covariance: bool = False,
        q: WhitenedGaussian | None = None,
        jitter: float = DEFAULT_JITTER,
    ) -> None:
        if not isinstance(kernel, PatchResponse):
            raise ValueError(f"expected a PatchResponse kernel, given {type(kernel).__name__}")
        super().__init__(kernel, inducing, num_maps, q, jitter)
        self.full_covariance = bool(full_covariance)

    def mean_function(self, x: ArrayLike) -> Float[Array, "N rows cols K"]:
        """The prior mean of the maps."""
        x, geometry = as_images(x), self.kernel.geometry
        grid, (height, width) = geometry.grid_shape(x.shape[1:3]), geometry.patch_shape
        patches = geometry.extract(x).reshape(len(x), *grid, height, width, x.shape[3])
        return self._channels_to_maps(patches[:, :, :, height // 2, width // 2])

    def predict(
        self, x: ArrayLike
    ) -> tuple[Float[Array, "N rows cols K"], Float[Array, "N rows cols K"]]:
        prior_mean = self.mean_function(x)
        layer, blocks, x = vary_together((self, whitener(self._kuu()), as_images(x)))
        marginals = layer.q._conditional()

        def on_tile(images: Array) -> tuple[Array, Array]:
            kuf = jax.lax.collapse(layer.kernel.kuf(layer.inducing, images), 1)
            mean, variance = marginals(whiten_with(blocks, kuf), layer.kernel.diag(images).ravel())
            shape = (len(images), *prior_mean.shape[1:])
            return mean.reshape(shape), variance.reshape(shape)

        entries = math.prod(prior_mean.shape[1:]) * len(self.q.mean)
        if len(x) * entries > _KEPT_ENTRIES:
            on_tile = jax.checkpoint(on_tile, prevent_cse=False)
        mean, variance = apply_in_tiles(on_tile, x, entries, _CPU_TILE_SIZE, _KEPT_ENTRIES)
        return prior_mean + mean, variance

    def predict_joint(
        self, x: ArrayLike
    ) -> tuple[Float[Array, "N rows cols K"], Float[Array, "N K P P"]]:
        """The mean, and each map's covariance between the patches of each image."""

        def one_image(layer: ConvLayer, whitened: Array, image: Array, _: None) -> Any:
            return layer.q.joint(whitened, layer.kernel(image, image)[0, :, 0])

        prior_mean = self.mean_function(x)
        mean, covariance = self._map_images(one_image, x, None, self.q.mean.size)
        return prior_mean + mean.reshape(prior_mean.shape), covariance

    def sample(self, keys: Key[Array, "*S N"], x: ArrayLike) -> Float[Array, "*S N rows cols K"]:
        if not self.full_covariance:
            return super().sample(keys, x)
        check_keys(keys, x)

        def one_image(layer: ConvLayer, whitened: Array, image: Array, keys: Array) -> Array:
            factor = layer._residual_factor(layer.kernel(image, image)[0, :, 0], whitened)
            return for_each_key(lambda key: layer._joint_draw(key, whitened, factor), keys)

        prior_mean = self.mean_function(x)
        width = len(self.q.mean) + math.prod(prior_mean.shape[1:3])
        draws = self._map_images(one_image, x, jnp.moveaxis(keys, -1, 0), width)
        return prior_mean + jnp.moveaxis(draws, 0, -3).reshape(keys.shape + prior_mean.shape[1:])

    def _map_images(
        self, function: Callable[..., Any], x: ArrayLike, extras: Any, entries_per_patch: int
    ) -> Any:
        """`function(layer, whitened, image[None], extra)` for each image, in tiles."""
        layer, blocks, x = vary_together((self, whitener(self._kuu()), as_images(x)))

        def one_image(item: tuple[Array, Any]) -> Any:
            image = item[0][None]
            whitened = whiten_with(blocks, layer.kernel.kuf(layer.inducing, image)[:, 0])
            return function(layer, whitened, image, item[1])

        patches = math.prod(self.kernel.geometry.grid_shape(x.shape[1:3]))
        return map_in_tiles(one_image, (x, extras), patches * entries_per_patch, None)

    def _channels_to_maps(self, pixels: Float[Array, "... C"]) -> Float[Array, "... K"]:
        maps = self.q.mean.shape[1]
        is_input = np.arange(pixels.shape[-1])[:, None] % maps == np.arange(maps)
        return matmul(pixels, jnp.asarray(is_input / np.maximum(is_input.sum(0), 1), pixels.dtype))
