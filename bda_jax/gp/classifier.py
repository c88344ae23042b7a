"""Shallow and deep convolutional GPs behind the `Classifier` interface."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from bda_jax import kernels
from bda_jax._core.checks import require_at_least
from bda_jax.gp.deep import DeepGP, naming_layer
from bda_jax.gp.initialisation import choose_inducing_patches, initial_lengthscale
from bda_jax.gp.layers import ConvLayer, SparseGP
from bda_jax.gp.linalg import DEFAULT_JITTER
from bda_jax.gp.variational import WhitenedGaussian
from bda_jax.gp.wrappers import as_classifier
from bda_jax.interfaces import Classifier
from bda_jax.kernels.patches import PairLike, as_images

# Initial lengthscales, as multiples of the typical distance between inducing patches. A hidden
# layer's is long so that its inducing patches explain most of its variance, leaving little noise.
_OUTPUT_LENGTHSCALE = 0.45
_HIDDEN_LENGTHSCALE = 1.5


def conv_gp_classifier(
    num_classes: int,
    *,
    kernel: Literal["tick", "weighted"] = "tick",
    patch_kernel: Callable[[Array, Array], kernels.Kernel] = kernels.RBF,
    depth: int = 1,
    num_inducing: int | Sequence[int] = 384,
    patch_shape: PairLike | Sequence[PairLike] = 5,
    strides: PairLike | Sequence[PairLike] = 1,
    padding: str | Sequence[str] = "VALID",
    hidden_maps: int | Sequence[int] = 10,
    full_covariance: bool = False,
    train_samples: int = 16,
    test_samples: int = 256,
    test_paths: int = 8,
    output_scale: float = 25.0,
    hidden_scale: float = 0.2,
    hidden_factor: float = 0.1,
    lengthscale: float | Sequence[float | None] | None = None,
    location_lengthscale: float = 3.0,
    jitter: float = DEFAULT_JITTER,
) -> Classifier:
    """Build a convolutional GP as a `Classifier`. Its params are a `DeepGP` on pixels in [0, 1].

    `num_inducing`, `patch_shape`, `strides`, `padding` and `lengthscale` take one value, or a list
    with one for each layer; `hidden_maps` likewise, for each hidden layer. For `patch_shape` and
    `strides`, a tuple of two integers is one (rows, columns) value; at depth 2, where that is
    ambiguous, it is refused.

    Args:
        num_classes: The number of logits.
        kernel: The output layer's: `TICK` or `WeightedPatchSum`.
        patch_kernel: `(variance, lengthscale) -> Kernel`, every layer's kernel on patches. It is
            called with the initial values that the options below give.
        depth: The number of layers, with the output layer.
        num_inducing: The number of inducing patches.
        patch_shape: The size of a patch.
        strides: The distance between patches.
        padding: "VALID" or "SAME".
        hidden_maps: The number of feature maps of a hidden layer.
        full_covariance: Whether hidden layers are sampled with the covariance between patches.
        train_samples: Draws of the logits in training, all on one path through the hidden layers.
        test_samples: Draws of the logits otherwise.
        test_paths: The number of paths that those draws are divided among.
        output_scale: The initial prior standard deviation of the output layer's patch response.
        hidden_scale: The same for a hidden layer, where pixels span [0, 1].
        hidden_factor: The initial standard deviation of a hidden q(u), relative to its prior's.
        lengthscale: The initial patch lengthscale for pixels in [0, 1]; None fits it to the data.
        location_lengthscale: The initial lengthscale of TICK's Matern 3/2 kernel, in pixels of the
            output layer's input.
        jitter: The relative jitter on each Kuu.
    """
    if kernel not in ("tick", "weighted"):
        raise ValueError(f"expected kernel 'tick' or 'weighted', given {kernel!r}")
    require_at_least(2, num_classes=num_classes)
    require_at_least(1, depth=depth, test_samples=test_samples, test_paths=test_paths)
    if depth > 1 and test_samples % test_paths:
        raise ValueError(
            f"expected test_samples to be a multiple of test_paths, {test_paths}, "
            f"given {test_samples}"
        )
    _check_positive(
        output_scale=output_scale, hidden_scale=hidden_scale, hidden_factor=hidden_factor
    )
    counts = _per_layer("num_inducing", num_inducing, depth)
    lengthscales = _per_layer("lengthscale", lengthscale, depth)
    widths = [*_per_layer("hidden_maps", hidden_maps, depth - 1), num_classes]
    shapes = _pair_per_layer("patch_shape", patch_shape, depth)
    steps = _pair_per_layer("strides", strides, depth)
    paddings = _per_layer("padding", padding, depth)
    geometries = []
    for index in range(depth):
        with naming_layer(index + 1):
            require_at_least(1, num_inducing=counts[index], hidden_maps=widths[index])
            geometries.append(kernels.PatchGeometry(shapes[index], steps[index], paddings[index]))

    def init_layer(index: int, key: PRNGKeyArray, x: Array) -> ConvLayer | SparseGP:
        geometry, is_hidden = geometries[index], index < depth - 1
        inducing = choose_inducing_patches(key, x, geometry, counts[index])
        if is_hidden or kernel != "tick":
            inducing = inducing.replace(locations=None)

        def in_dtype(value: ArrayLike) -> Array:
            return jnp.asarray(value, x.dtype)

        length = lengthscales[index]
        if length is None:
            multiple = _HIDDEN_LENGTHSCALE if is_hidden else _OUTPUT_LENGTHSCALE
            length = initial_lengthscale(inducing.patches, multiple)
        scale = hidden_scale if is_hidden else output_scale
        base = patch_kernel(in_dtype(scale**2), in_dtype(length))
        layout: dict[str, Any] = vars(geometry)
        if is_hidden:
            q = WhitenedGaussian(jnp.zeros((counts[index], widths[index]), x.dtype), hidden_factor)
            return ConvLayer(
                kernels.PatchResponse(base, **layout),
                inducing,
                widths[index],
                full_covariance=full_covariance,
                q=q,
                jitter=jitter,
            )
        weights = jnp.ones(geometry.grid_shape(x.shape[1:3]), x.dtype)
        summed: kernels.Kernel = kernels.WeightedPatchSum(base, weights=weights, **layout)
        if kernel == "tick":
            location = kernels.Matern32(in_dtype(1.0), in_dtype(location_lengthscale))
            summed = kernels.TICK(base, location, weights=weights, **layout)
        return SparseGP(summed, inducing, num_classes, jitter=jitter)

    def build(key: PRNGKeyArray, x: Array) -> DeepGP:
        layers = []
        for index in range(depth):
            with naming_layer(index + 1):
                layer = init_layer(index, jax.random.fold_in(key, index), x)
            if isinstance(layer, ConvLayer):
                x = jax.jit(ConvLayer.mean_function)(layer, x)
            layers.append(layer)
        return DeepGP(layers)

    return as_classifier(
        build,
        preprocess=_to_unit_range,
        train_samples=train_samples,
        test_samples=test_samples,
        test_paths=test_paths,
    )


def parameter_labels(params: Any) -> Any:
    """Label each leaf of a pytree of GP layers, so that Optax can give each kind its own rate.

    "mean" is the mean of a q(u), and "factor" the entries below the diagonal of its covariance
    factor, which are many and need a small learning rate. "location" is the inducing patches'
    locations, which are in pixels and need a large one. "other" is all the rest.
    """

    def label(node: Any) -> Any:
        if isinstance(node, WhitenedGaussian):
            strips = ("factor",) * len(node.strips)
            return node.replace(mean="mean", log_scale="other", strips=strips)
        if isinstance(node, kernels.InducingPatches):
            locations = None if node.locations is None else "location"
            return node.replace(patches="other", locations=locations)
        return "other"

    kinds = WhitenedGaussian, kernels.InducingPatches
    return jax.tree.map(label, params, is_leaf=lambda node: isinstance(node, kinds))


def _to_unit_range(images: Array) -> Array:
    return (as_images(images) + 1) / 2


def _per_layer(name: str, value: Any, count: int) -> list[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        fault = (
            f"layer {len(value) + 1} has none"
            if len(value) < count
            else f"layer {count + 1} takes none"
        )
        raise ValueError(
            f"expected one {name}, or {count} for as many layers, given {value!r}: {fault}"
        )
    return list(value)


def _pair_per_layer(name: str, value: Any, depth: int) -> list[Any]:
    if not (isinstance(value, tuple) and len(value) == 2 and all(type(n) is int for n in value)):
        return _per_layer(name, value, depth)
    if depth == 2 and value[0] != value[1]:
        raise ValueError(
            f"{name}={value} is ambiguous at depth 2: write {list(value)} for layer 1 and layer 2, "
            f"or {[value, value]} for rows and columns"
        )
    return [value] * depth


def _check_positive(**values: float) -> None:
    for name, value in values.items():
        if not value > 0:
            raise ValueError(f"expected a positive {name}, given {value}")
