"""What exact and collapsed GPs share: targets, a mean function, Gaussian noise, and the fit."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal, Self, TypeAlias, overload

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float

from bda_jax._core.checks import require_at_least
from bda_jax._core.losses import one_hot
from bda_jax.gp.data_checks import check_deviation, check_finite, check_resolution
from bda_jax.gp.optimisation import LBFGS, Trace, minimise, moved_leaves
from bda_jax.gp.starts import started
from bda_jax.kernels import Kernel
from bda_jax.kernels.pytree import ArrayOrList, PyTree, as_float, static, to_log, variance_from_log

Mean: TypeAlias = ArrayOrList | Callable[..., Any] | None

DEFAULT_NOISE = 0.1
_FRACTIONS = 1, 1 / 4, 1 / 16, 1 / 64
"""The lengthscales that a fit may start from, as fractions of the distance between inputs. From too
long a one, a fit takes a quickly varying function for noise."""
_ROUNDING_MARGIN = 4.0


class RegressionGP(PyTree):
    """K GPs that share a kernel, observed with Gaussian noise."""

    kernel: Kernel
    log_noise_variance: Float[Array, "*N"]
    num_classes: int | None = static()
    # The default serves models that were saved without this field.
    mean: Any = dataclasses.field(default=None, kw_only=True)

    def __init__(
        self, kernel: Kernel, noise_variance: ArrayOrList, mean: Mean, num_classes: int | None
    ) -> None:
        if not kernel._is_single_output:
            raise ValueError("expected a kernel with one output per input, given one per patch")
        if num_classes is not None:
            require_at_least(2, num_classes=num_classes)
        self.kernel, self.mean = kernel, _as_mean(mean)
        self.log_noise_variance = to_log("noise_variance", noise_variance, max_ndim=1)
        self.num_classes = None if num_classes is None else int(num_classes)

    @property
    def noise_variance(self) -> Float[Array, "*N"]:
        return variance_from_log(self.log_noise_variance)

    @overload
    def fit(
        self,
        x: ArrayLike,
        y: ArrayLike,
        *,
        steps: int = ...,
        optimizer: optax.GradientTransformation | None = ...,
        tolerance: float = ...,
        return_trace: Literal[False] = ...,
    ) -> Self: ...

    @overload
    def fit(
        self,
        x: ArrayLike,
        y: ArrayLike,
        *,
        steps: int = ...,
        optimizer: optax.GradientTransformation | None = ...,
        tolerance: float = ...,
        return_trace: Literal[True],
    ) -> tuple[Self, Trace]: ...

    def fit(
        self,
        x: ArrayLike,
        y: ArrayLike,
        *,
        steps: int = 500,
        optimizer: optax.GradientTransformation | None = None,
        tolerance: float = 1e-3,
        return_trace: bool = False,
    ) -> Any:
        """Return the model that maximises the evidence, or for a `CollapsedGP` its bound.

        The result is the best model that any step reached. The fit has converged once 4 steps in a
        row gain less than `tolerance` in all, or 30 steps for an optimiser without a line search.
        The optimiser moves offsets from the start, so weight decay pulls towards the start. Set
        `mean=0.0` before you build an Optax mask from a model, since a fit adds that leaf.

        A penalty keeps a learned noise variance near or above 4 sqrt(N) eps times the kernel's
        variance, where eps is the floats' precision. Below that, the evidence would be rounding
        error. The trace's values include the penalty. The parameters of a kernel of your own start
        as they are, and `1.0 * kernel` gives it a variance that is fitted.

        The data may be in any unit. A lengthscale, variance, noise or constant mean that has its
        default value starts from the data's own scale. A model of real targets without a mean
        gains a constant one. Noise for each point, and whatever `optimizer` freezes, stay fixed.

        Args:
            steps: The most steps to take.
            optimizer: Any of Optax's. By default, L-BFGS.
            tolerance: The gain in the log evidence below which the fit has converged.
            return_trace: If True, return the model and the `Trace` of the log evidence.
        """
        require_at_least(0, steps=steps)
        if not tolerance >= 0:
            raise ValueError(f"expected a tolerance of zero or more, given {tolerance}")
        check_finite(inputs=x, targets=y)
        check_resolution(inputs=x, targets=y)
        check_deviation(inputs=x, targets=y)
        model, trace = _fit(self, jnp.asarray(x), jnp.asarray(y), tolerance, steps, optimizer)
        return (model, trace) if return_trace else model

    def _objective(self, x: ArrayLike, y: ArrayLike) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """What `fit` maximises, and the kernel's mean variance at the inputs."""
        raise NotImplementedError

    def _units(self, deviation: Float[Array, ""]) -> Self:
        """The size of a step of 1 in each leaf, which makes a fit the same in any unit."""
        units = jax.tree.map(lambda _: 1.0, self)
        return units.replace(mean=deviation) if _is_constant(self.mean) else units

    def _targets(self, x: ArrayLike, y: ArrayLike, dtype: Any) -> Float[Array, "N K"]:
        check_resolution(inputs=x, targets=y)
        targets = as_targets(x, y, self.num_classes, dtype)
        if jnp.shape(self.log_noise_variance) not in ((), targets.shape[:1]):
            raise ValueError(
                f"expected one noise variance, or one for each of {len(targets)} examples, "
                f"given {len(self.log_noise_variance)}"
            )
        return targets


@jax.jit(static_argnames=("steps", "optimizer"))
def _fit(
    model: RegressionGP, x: Array, y: Array, tolerance: ArrayLike, steps: int, optimizer: Any
) -> tuple[RegressionGP, Trace]:
    targets = model._targets(x, y, float)
    if model.mean is None and model.num_classes is None:
        dtype = jnp.result_type(as_float(x), *jax.tree.leaves(model))
        model = model.replace(mean=jnp.zeros_like(targets[0], dtype).squeeze())
    origin = optax.tree.zeros_like(model, jnp.result_type(*jax.tree.leaves(model)))
    is_trained = jax.tree.map(lambda _: True, model)
    if optimizer is not None:
        is_trained = moved_leaves(optimizer, origin)
    if model.log_noise_variance.ndim:
        is_trained = is_trained.replace(log_noise_variance=False)

    def loss(model: RegressionGP) -> tuple[Array, Array]:
        objective, variance = model._objective(x, y)
        penalty = targets.size * _shortfall(model.noise_variance.min(), variance, len(targets)) ** 2
        return jnp.where(is_trained.log_noise_variance, penalty, 0) - objective, variance

    start, first_loss, variance = _start(model, is_trained, x, targets, loss)
    units = start._units(jnp.sqrt(variance))
    # A line search allows for rounding in proportion to the loss, whose level depends on the unit.
    level = first_loss + targets.size

    def moved(offsets: RegressionGP) -> RegressionGP:
        def move(leaf: Array, offset: Array, unit: ArrayLike, is_trained: ArrayLike) -> Array:
            return leaf + (offset * unit * is_trained).astype(leaf.dtype)

        return jax.tree.map(move, start, offsets, units, is_trained)

    @jax.jit  # A line search calls it in several places, and it is traced for one.
    def loss_at(offsets: RegressionGP) -> Array:
        return (loss(moved(offsets))[0] - level).astype(offsets.log_noise_variance.dtype)

    offsets, trace = minimise(loss_at, origin, optimizer or LBFGS, steps, tolerance)
    return moved(offsets), trace._replace(values=-(trace.values + level))


def _shortfall(noise: Array, variance: Array, count: int) -> Float[Array, ""]:
    """How far the log noise lies below the rounding error of a covariance matrix, or 0.

    There the evidence is rounding too, and a fit to noiseless targets would chase it.
    """
    rounding = _ROUNDING_MARGIN * math.sqrt(count) * jnp.finfo(variance.dtype).eps * variance
    return jnp.log(jnp.maximum(rounding, noise)) - jnp.log(noise)


def _start(
    model: RegressionGP, is_trained: Any, x: Array, targets: Array, loss: Callable[[Any], Any]
) -> tuple[RegressionGP, Array, Array]:
    """Return the model with what is unset on the data's scales, and its `loss`'s two results."""
    if _is_constant(mean := model.mean):
        centre = targets.mean(0) if mean.size == targets.shape[1] else targets.mean()
        is_unset = is_trained.mean & jnp.all(mean == 0)
        model = model.replace(mean=mean + (is_unset * centre).squeeze().astype(mean.dtype))
    residuals = with_mean(targets, model.mean, x, sign=-1)
    log_noise = model.log_noise_variance
    is_unset = is_trained.log_noise_variance & (jnp.abs(log_noise - math.log(DEFAULT_NOISE)) < 1e-6)
    shift = is_unset * jnp.log(_or_one(residuals.var(0).mean()))
    model = model.replace(log_noise_variance=log_noise + shift.astype(log_noise.dtype))
    variance = _or_one(jnp.mean(residuals**2))

    def candidate(fraction: Array) -> tuple[Kernel, Array, Array]:
        kernel = started(model.kernel, is_trained.kernel, as_float(x), fraction, variance)
        value, prior_variance = loss(model.replace(kernel=kernel))
        return kernel, value, prior_variance

    candidates = jax.lax.map(candidate, jnp.array(_FRACTIONS))
    best = jnp.nan_to_num(candidates[1], nan=jnp.inf).argmin()
    kernel, value, prior_variance = jax.tree.map(lambda leaves: leaves[best], candidates)
    return model.replace(kernel=kernel), value, prior_variance


def _or_one(variance: Array) -> Array:
    return jnp.where(variance > 0, variance, 1)


def _as_mean(mean: Mean) -> Any:
    if mean is None:
        return None
    if callable(mean):
        return jax.tree_util.Partial(mean) if jax.tree_util.all_leaves([mean]) else mean
    if (constant := as_float(mean)).ndim > 1:
        raise ValueError(
            f"expected a function, a scalar or a vector as the mean, given shape {constant.shape}"
        )
    return constant


def _is_constant(mean: Any) -> bool:
    return mean is not None and not callable(mean)


def with_mean(values: Any, mean: Any, x: Any, sign: int = 1) -> Any:
    """Return `values` [N, K] plus `sign` times the prior's mean at the inputs `x`."""
    if mean is None:
        return values
    count, outputs = values.shape
    if callable(mean):
        mean = jnp.asarray(mean(as_float(x)))
        if mean.shape not in ((), (count,), (count, 1), values.shape):
            raise ValueError(
                f"expected the mean function to return shape ({count},) or {values.shape}, "
                f"given {mean.shape}"
            )
        mean = mean[:, None] if mean.ndim == 1 else mean
    elif mean.size not in (1, outputs):
        raise ValueError(
            f"expected one constant mean, or one for each of {outputs} outputs, given {mean.size}"
        )
    return values + sign * mean.astype(values.dtype)


def as_targets(
    x: ArrayLike, y: ArrayLike, num_classes: int | None, dtype: Any
) -> Float[Array, "N K"]:
    """Regression targets for the inputs `x`; of classes, the one-hot rows minus 1/K."""
    shape, y = jnp.shape(x), jnp.asarray(y)
    if not shape or shape[0] == 0:
        raise ValueError(f"expected at least one example, given inputs of shape {shape}")
    is_per_class = num_classes is None or y.shape[1:] in ((), (1,), (num_classes,))
    if y.shape[:1] != shape[:1] or y.ndim > 2 or not is_per_class:
        raise ValueError(
            f"expected targets of shape ({shape[0]},) or ({shape[0]}, {num_classes or 'K'}), "
            f"given {y.shape}"
        )
    targets = y.reshape(len(y), -1).astype(dtype)
    if num_classes is None:
        return targets
    if targets.shape[1] == 1:
        targets = one_hot(y.ravel(), num_classes, targets.dtype)
    return targets - 1 / num_classes
