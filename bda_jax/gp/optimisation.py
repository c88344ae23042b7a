"""Minimising a deterministic loss with any Optax optimiser, until it converges."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from bda_jax.kernels.freezing import unmasked

# Near a minimum, float32's rounding hides a decrease. Within `approx_dec_rtol` the slope judges
# it instead, and a search that fails all the same gives up sooner than Optax's would.
LBFGS = optax.lbfgs(
    linesearch=optax.scale_by_zoom_linesearch(8, approx_dec_rtol=1e-3, initial_guess_strategy="one")
)

# Steps without a gain that end a run. Without a line search, momentum overshoots for a while.
_PATIENCE_WITH_SEARCH, _PATIENCE = 4, 30


class Trace(NamedTuple):
    """The course of a fit.

    Attributes:
        values: The objective at the start, and after each step. The entries after the last step
            have the best value, so the cap alone sets the length.
        steps: The number of steps taken.
        has_converged: False if the cap ended the fit.
    """

    values: Float[Array, " T"]
    steps: Int[Array, ""]
    has_converged: Bool[Array, ""]


class _Run(NamedTuple):
    """`mark` is the loss after the last gain of over the tolerance, `stalled` steps ago."""

    point: Any
    state: Any
    best_point: Any
    best: Array
    mark: Array
    stalled: Array
    values: Array
    evaluated: Array


def minimise(
    loss: Callable[[Any], Array],
    start: Any,
    optimizer: optax.GradientTransformation,
    steps: int,
    tolerance: ArrayLike,
) -> tuple[Any, Trace]:
    """Return the best point of at most `steps` steps, and the trace of the loss.

    A run has converged when 30 steps in a row gain no more than `tolerance` between them, or 4
    steps with Optax's zoom line search. All leaves of `start`, and the loss, have one dtype.
    """
    solver = optax.with_extra_args_support(optimizer)
    state = solver.init(start)
    patience = _PATIENCE if _zoom_search(state) is None else _PATIENCE_WITH_SEARCH
    evaluate = jax.value_and_grad(loss)

    def value_and_gradient(run: _Run) -> tuple[Array, Any]:
        if (search := _zoom_search(run.state)) is None:
            return evaluate(run.point)
        # The search has evaluated the point, but for the gradient of frozen leaves.
        gradient = unmasked(search.grad, optax.tree.zeros_like(run.point))
        return lax.cond(
            jnp.isfinite(search.value), lambda _: (search.value, gradient), evaluate, run.point
        )

    def is_running(run: _Run) -> Array:
        return (run.evaluated <= steps) & (run.stalled < patience)

    def step(run: _Run) -> _Run:
        value, gradient = value_and_gradient(run)
        has_gained = value < run.mark - tolerance
        best_point, best = optax.tree.where(
            value < run.best, (run.point, value), (run.best_point, run.best)
        )
        run = run._replace(
            best_point=best_point,
            best=best,
            mark=jnp.where(has_gained, value, run.mark),
            stalled=jnp.where(has_gained, 0, run.stalled + 1),
            values=run.values.at[run.evaluated].set(value),
            evaluated=run.evaluated + 1,
        )

        def move() -> _Run:
            updates, state = solver.update(
                gradient, run.state, run.point, value=value, grad=gradient, value_fn=loss
            )
            return run._replace(point=optax.apply_updates(run.point, updates), state=state)

        return lax.cond(is_running(run), move, lambda: run)

    values = jnp.zeros(steps + 1, jax.tree.leaves(start)[0].dtype)
    infinity, zero = jnp.full_like(values[0], jnp.inf), jnp.zeros((), int)
    first = _Run(start, state, start, infinity, infinity, zero, values, zero)
    run = lax.while_loop(is_running, step, first)
    values = jnp.where(jnp.arange(steps + 1) < run.evaluated, run.values, run.best)
    has_converged = (run.stalled >= patience) & jnp.isfinite(run.values[run.evaluated - 1])
    return run.best_point, Trace(values, run.evaluated - 1, has_converged)


def moved_leaves(optimizer: optax.GradientTransformation, params: Any) -> Any:
    """Return whether the optimiser moves each leaf, which it does not if the leaf is frozen.

    An optimiser is opaque, so this tries it on a slope. A warm-up's first rate may be zero.
    """

    def slope(point: Any) -> Array:
        return jnp.asarray(optax.tree.sum(point))

    point, _ = minimise(slope, optax.tree.zeros_like(params), optimizer, _PATIENCE, 0.0)
    return jax.tree.map(lambda leaf: jnp.any(leaf != 0), point)


def _zoom_search(state: Any) -> optax.ScaleByZoomLinesearchState | None:
    def is_search(part: Any) -> bool:
        return isinstance(part, optax.ScaleByZoomLinesearchState)

    return next(filter(is_search, jax.tree.leaves(state, is_leaf=is_search)), None)
