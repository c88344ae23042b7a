"""A jaxpr as ONNX's operators. All that does not depend on the image is computed now."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from launch.shipping.graph import Graph, Tensor

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2"}
_UNCHANGED = {"copy", "optimization_barrier", "stop_gradient"}
# NumPy does these to constants, which spares a compilation for each.
_REARRANGEMENTS = {"broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "transpose"}
_ALIKE = "Abs Add And Cos Div Erf Exp Floor Log Max Min Mul Neg Not Or Pow Sign Sin Sqrt Sub Tanh"
_ELEMENTWISE = {name.lower(): name for name in _ALIKE.split()}
_ELEMENTWISE |= {"eq": "Equal", "gt": "Greater", "lt": "Less", "logistic": "Sigmoid"}
_ELEMENTWISE |= {"ge": "GreaterOrEqual", "le": "LessOrEqual"}
_REDUCTIONS = {f"reduce_{name}": f"Reduce{name.title()}" for name in ("max", "min", "sum")}
_SCATTERS = {"scatter": "none", "scatter-add": "add", "scatter-min": "min", "scatter-max": "max"}


class Untranslatable(Exception):
    """Its text names the operation."""


def _window(combine: Callable[..., Any], edge: float, x: Any, **params: Any) -> Any:
    """A pool, from a slice for each place in its window."""
    if {*params["base_dilation"], *params["window_dilation"]} != {1}:
        raise Untranslatable("a dilated pool")
    x, size = jnp.pad(x, params["padding"], constant_values=edge), params["window_dimensions"]
    ends = np.subtract(x.shape, size) + 1
    slices = (lax.slice(x, at, ends + at, params["window_strides"]) for at in np.ndindex(size))
    return functools.reduce(combine, slices)


def _places(shape: Any, numbers: Any, sizes: Any, indices: Any) -> Any:
    """Where a gather reads in the flat operand. Its indices are clipped."""
    places = lax.iota(np.int32, math.prod(shape)).reshape(shape)
    offsets = lax.gather(places, jnp.zeros_like(indices), numbers, sizes, mode="clip")
    axes = list(numbers.start_index_map)
    strides = np.array([math.prod(shape[axis + 1 :]) for axis in axes], np.int32)
    starts = jnp.clip(indices, 0, np.subtract(shape, sizes)[axes]) * strides
    return offsets + jnp.expand_dims(starts.sum(-1), numbers.offset_dims)


def _dynamic_slice(x: Any, *starts: Any, slice_sizes: Any) -> Any:
    axes = tuple(range(x.ndim))
    return lax.gather(x, jnp.stack(starts), lax.GatherDimensionNumbers(axes, (), axes), slice_sizes)


_IN_SIMPLER_TERMS: dict[str, Callable[..., Any]] = {
    "dynamic_slice": _dynamic_slice,
    "erfc": lambda x, **_: 1 - lax.erf(x),
    "expm1": lambda x, **_: jnp.exp(x) - 1,
    "integer_pow": lambda x, y: x * x if y == 2 else x ** jnp.asarray(y, x.dtype),
    "is_finite": lambda x: abs(x) < np.inf,
    "log1p": lambda x, **_: jnp.log(1 + x),
    "ne": lambda x, y: ~(x == y),
    "reduce_window_max": functools.partial(_window, jnp.maximum, -np.inf),
    "reduce_window_sum": functools.partial(_window, jnp.add, 0),
    "rsqrt": lambda x, **_: 1 / jnp.sqrt(x),
    "square": lambda x: x * x,
    "stack": lambda *x, axis: jnp.concatenate([jnp.expand_dims(a, axis) for a in x], axis),
}


class Translation(Graph):
    def run(self, jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
        """The outputs of a jaxpr, closed or not."""
        inputs, jaxpr = [*getattr(jaxpr, "consts", ()), *inputs], getattr(jaxpr, "jaxpr", jaxpr)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

        def read(variable: Any) -> Any:
            x = variable.val if isinstance(variable, Literal) else values[variable]
            return x if isinstance(x, Tensor) else np.asarray(x, variable.aval.dtype)

        for equation in jaxpr.eqns:
            results = self._equation(equation, [*map(read, equation.invars)])
            results = results if equation.primitive.multiple_results else [results]
            values.update(zip(equation.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    def _call(self, function: Any, types: Sequence[Any], inputs: Sequence[Any]) -> Any:
        return self.run(jax.make_jaxpr(function)(*types), inputs)[0]

    def _equation(self, equation: Any, inputs: list[Any]) -> Any:
        name, params = equation.primitive.name, equation.params
        takes, gives = ([v.aval for v in part] for part in (equation.invars, equation.outvars))
        if name in _CALLS:
            return self.run(params.get("jaxpr") or params["call_jaxpr"], inputs)
        if name in _UNCHANGED:
            return inputs if equation.primitive.multiple_results else inputs[0]
        if name == "platform_index":  # The other branches are shaped for XLA.
            return params["platforms"].index(None)
        if name == "cond" and not isinstance(inputs[0], Tensor):
            return self.run(params["branches"][inputs[0]], inputs[1:])
        if name not in _REARRANGEMENTS and not any(isinstance(x, Tensor) for x in inputs):
            return equation.primitive.bind(*inputs, **params)
        if not (equation.primitive.multiple_results or gives[0].size):
            return np.zeros(gives[0].shape)
        if name in _IN_SIMPLER_TERMS:
            return self._call(functools.partial(_IN_SIMPLER_TERMS[name], **params), takes, inputs)
        if name == "scan" and not params["reverse"]:
            return self._scan(params["jaxpr"], params["length"], takes, gives, inputs)
        return self._operation(name, params, takes, gives[0], inputs)

    def _scan(self, body: Any, length: int, takes: Any, gives: Any, inputs: list[Any]) -> Any:
        # What is scanned has one more axis outside the body than inside.
        first = sum(a.ndim == b.ndim for a, b in zip(takes, body.in_avals, strict=True))
        shared = first - sum(a.ndim == b.ndim for a, b in zip(gives, body.out_avals, strict=True))
        if length == 0:
            return inputs[shared:first] + [np.zeros(x.shape) for x in gives[first - shared :]]
        # ONNX counts the steps by a scanned input, and JAX need not have one.
        return self.scan(
            lambda own: self.run(body, inputs[:shared] + own[:-1]),
            inputs[shared:first],
            [*inputs[first:], np.zeros(length, np.int32)],
            [*body.in_avals[shared:], np.int32(0)],
            body.out_avals,
        )

    def _operation(self, name: str, params: Any, takes: Any, gives: Any, inputs: list[Any]) -> Any:
        x, shape = inputs[0], takes[0].shape
        match name:
            case _ if name in _ELEMENTWISE:
                return self.node(_ELEMENTWISE[name], *inputs)
            case _ if name in _REDUCTIONS:
                options: Any = {"keepdims": 0, "noop_with_empty_axes": 1}
                return self.node(_REDUCTIONS[name], x, params["axes"], **options)
            case "argmax" | "argmin":
                kind = f"Arg{name[3:].title()}"
                return self.cast(
                    self.node(kind, x, axis=params["axes"][0], keepdims=0), gives.dtype
                )
            case "rem":
                return self.node("Mod", *inputs, fmod=1)
            case "top_k":
                axis = params.get("axis", -1)
                values, places = self.nodes("TopK", [x, [params["k"]]], 2, axis=axis)
                return values, self.cast(places, np.int32)
            case "select_n" if takes[0].dtype == bool:
                return self.node("Where", x, inputs[2], inputs[1])
            case "convert_element_type":
                return self.cast(x, gives.dtype) if isinstance(x, Tensor) else x.astype(gives.dtype)
            case "reshape" | "squeeze":
                order = name == "reshape" and params["dimensions"]
                return self.reshape(self.transpose(x, order or ()), gives.shape)
            case "transpose":
                return self.transpose(x, params["permutation"])
            case "broadcast_in_dim":
                sizes = dict(zip(params["broadcast_dimensions"], shape, strict=True))
                x = self.reshape(x, [sizes.get(axis, 1) for axis in range(gives.ndim)])
                if not isinstance(x, Tensor):
                    return np.broadcast_to(x, gives.shape)
                return x if takes[0].size == gives.size else self.node("Expand", x, gives.shape)
            case "concatenate":
                return self.node("Concat", *inputs, axis=params["dimension"])
            case "split":
                sizes = params["sizes"]
                return self.nodes("Split", [x, sizes], len(sizes), axis=params["axis"])
            case "tile":
                return self.node("Tile", x, params["reps"])
            case "unstack":
                axis = params["axis"]
                return [self.node("Gather", x, at, axis=axis) for at in range(shape[axis])]
            case "slice":
                ends = params["start_indices"], params["limit_indices"], range(len(shape))
                return self.node("Slice", x, *ends, params["strides"] or [1] * len(shape))
            case "rev":
                back = np.full(len(params["dimensions"]), -1, np.int64)
                return self.node("Slice", x, back, back << 62, params["dimensions"], back)
            case "pad" if not any(gaps for *_, gaps in params["padding_config"]):
                before, after, _ = zip(*params["padding_config"], strict=True)
                return self.node("Pad", x, before + after, inputs[1])
            case "gather":
                plan = shape, params["dimension_numbers"], params["slice_sizes"]
                places = self._call(functools.partial(_places, *plan), takes[1:], inputs[1:])
                return self.node("Gather", self.reshape(x, [-1]), places)
            case _ if name in _SCATTERS and not isinstance(inputs[1], Tensor):
                return self._scatter(_SCATTERS[name], params["dimension_numbers"], takes, inputs)
            case "dot_general":
                summed, batch = params["dimension_numbers"]
                return self.reshape(self._product(summed, batch, takes, inputs), gives.shape)
            case "triangular_solve" if not isinstance(x, Tensor):
                with jax.enable_x64(True):
                    identity = np.broadcast_to(np.eye(shape[-1]), shape)
                    solve = lax.linalg.triangular_solve_p.bind
                    inverse = np.asarray(solve(np.float64(x), identity, **params), gives.dtype)
                factors = inverse, inputs[1]
                return self.node("MatMul", *(factors if params["left_side"] else factors[::-1]))
            case "conv_general_dilated" if {*params["lhs_dilation"]} == {1}:
                *orders, last = params["dimension_numbers"]
                maps = self.node(
                    "Conv",
                    *map(self.transpose, inputs, orders),
                    strides=params["window_strides"],
                    pads=np.transpose(params["padding"]).ravel().tolist(),
                    dilations=params["rhs_dilation"],
                    group=params["feature_group_count"],
                )
                return self.transpose(maps, np.argsort(last).tolist())
        raise Untranslatable(f"the operation {name}")

    def _product(self, summed: Any, batch: Any, takes: Any, inputs: list[Any]) -> Tensor:
        """[batch, left's other axes, summed] @ [batch, summed, right's other axes]."""
        factors = []
        for side, (x, shape) in enumerate(zip(inputs, (a.shape for a in takes), strict=True)):
            others = [axis for axis in range(len(shape)) if axis not in summed[side] + batch[side]]
            groups = [summed[side], others] if side else [others, summed[side]]
            groups = [batch[side], *groups] if batch[side] else groups
            x = self.transpose(x, [axis for group in groups for axis in group])
            factors.append(self.reshape(x, [math.prod(shape[a] for a in axes) for axes in groups]))
        return self.node("MatMul", *factors)

    def _scatter(self, reduction: str, numbers: Any, takes: Any, inputs: list[Any]) -> Tensor:
        """It writes where the gather with the same dimension numbers reads."""
        shape, single = takes[0].shape, numbers.inserted_window_dims + numbers.operand_batching_dims
        window = (takes[2].shape[axis] for axis in numbers.update_window_dims)
        sizes = [1 if axis in single else next(window) for axis in range(len(shape))]
        plan = functools.partial(_places, shape, lax.GatherDimensionNumbers(*numbers), sizes)
        places = self._call(plan, takes[1:2], inputs[1:2])
        flat = (self.reshape(x, [-1]) for x in (inputs[0], places, inputs[2]))
        return self.reshape(self.node("ScatterElements", *flat, reduction=reduction), shape)
