"""The jaxpr for one image as ONNX's operators on a batch.

All that does not depend on the image is computed now, and loops are unrolled.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from bda_jax.kernels.distances import squared_distances
from launch.shipping.graph import Graph, Layout, Shape, Tensor, Value

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2"}
_UNCHANGED = {"copy", "optimization_barrier", "stop_gradient"}
# NumPy does these to constants, which spares a compilation for each.
_REARRANGEMENTS = {"broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "transpose"}
_ALIKE = "Abs Add Cos Div Erf Exp Floor Log Max Min Mul Neg Pow Sign Sin Sqrt Sub Tanh"
_ELEMENTWISE = {name.lower(): name for name in _ALIKE.split()}
_ELEMENTWISE |= {"eq": "Equal", "gt": "Greater", "lt": "Less", "logistic": "Sigmoid"}
_ELEMENTWISE |= {"ge": "GreaterOrEqual", "le": "LessOrEqual"}
_REDUCTIONS = {f"reduce_{name}": f"Reduce{name.title()}" for name in ("max", "min", "sum")}
_ARITHMETIC = {*_ELEMENTWISE, *_REDUCTIONS, "conv_general_dilated", "dot_general"}
_SCATTERS = {"scatter": "none", "scatter-add": "add", "scatter-min": "min", "scatter-max": "max"}
_MOST_UNROLLED_DIMENSIONS = 16
_FEWEST_TOKEN_VALUES = 1000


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


def _split(x: Any, sizes: Sequence[int], axis: int) -> list[Any]:
    ends = np.cumsum(sizes).tolist()
    pairs = zip(ends, sizes, strict=True)
    return [lax.slice_in_dim(x, end - size, end, axis=axis) for end, size in pairs]


def _unstack(x: Any, axis: int) -> list[Any]:
    return [lax.index_in_dim(x, at, axis, keepdims=False) for at in range(x.shape[axis])]


def _tile(x: Any, reps: Sequence[int]) -> Any:
    paired = [size for pair in zip(reps, x.shape, strict=True) for size in pair]
    copies = lax.broadcast_in_dim(x, paired, range(1, len(paired), 2))
    return copies.reshape(np.multiply(reps, x.shape))


def _distances_by_product(x: Any, y: Any) -> Any:
    """|x|^2 + |y|^2 - 2 x.y. The library's loop would leave four nodes for each dimension."""
    return jnp.maximum((x * x).sum(1)[:, None] + (y * y).sum(1) - 2 * (x @ y.T), 0)


def _is_long_distance(body: Any, takes: Any) -> bool:
    """Whether a call is of `squared_distances`, on long vectors and not under `vmap`."""
    if body.debug_info.func_name != squared_distances.fun.__name__:
        return False
    return [x.ndim for x in takes] == [2, 2] and takes[0].shape[1] > _MOST_UNROLLED_DIMENSIONS


def _truncated(x: Any) -> Any:
    return jnp.sign(x) * jnp.floor(abs(x))


def _num_true(*operands: Any) -> Any:
    """Logic is done by counting, since OpenCV has no logical operators."""
    if operands[0].dtype != bool:
        raise Untranslatable("an operation on bits")
    return functools.reduce(jnp.add, (x.astype(np.float32) for x in operands))


def _is_float16(x: np.ndarray) -> bool:
    """Whether a large array was rounded to float16, as tokens are."""
    if x.dtype.kind != "f" or x.size < _FEWEST_TOKEN_VALUES:
        return False
    with np.errstate(over="ignore"):
        return np.array_equal(x, x.astype(np.float16))


_IN_SIMPLER_TERMS: dict[str, Callable[..., Any]] = {
    "and": lambda x, y: _num_true(x, y) > 1,
    "dynamic_slice": _dynamic_slice,
    "erfc": lambda x, **_: 1 - lax.erf(x),
    "expm1": lambda x, **_: jnp.exp(x) - 1,
    "integer_pow": lambda x, y: x * x if y == 2 else x ** jnp.asarray(y, x.dtype),
    "is_finite": lambda x: abs(x) < np.inf,
    "log1p": lambda x, **_: jnp.log(1 + x),
    "ne": lambda x, y: ~(x == y),
    "not": lambda x: _num_true(x) < 1,
    "or": lambda x, y: _num_true(x, y) > 0,
    "reduce_window_max": functools.partial(_window, jnp.maximum, -np.inf),
    "reduce_window_sum": functools.partial(_window, jnp.add, 0),
    "rsqrt": lambda x, **_: 1 / jnp.sqrt(x),
    "split": _split,
    "square": lambda x: x * x,
    "stack": lambda *x, axis: jnp.concatenate([jnp.expand_dims(a, axis) for a in x], axis),
    "tile": _tile,
    "unstack": _unstack,
}


class Translation(Graph):
    def run(self, jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
        """Return the outputs of a jaxpr, closed or not."""
        inputs, jaxpr = [*getattr(jaxpr, "consts", ()), *inputs], getattr(jaxpr, "jaxpr", jaxpr)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

        def read(variable: Any) -> Value:
            x = variable.val if isinstance(variable, Literal) else values[variable]
            return x if isinstance(x, Tensor) else np.asarray(x, variable.aval.dtype)

        for equation in jaxpr.eqns:
            results = self._equation(equation, [*map(read, equation.invars)])
            values.update(zip(equation.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    def _call(self, function: Any, types: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        return self.run(jax.make_jaxpr(function)(*types), inputs)

    def _equation(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        name, params = equation.primitive.name, equation.params
        takes, gives = ([v.aval for v in part] for part in (equation.invars, equation.outvars))
        if name in _CALLS:
            body = params.get("jaxpr") or params["call_jaxpr"]
            if _is_long_distance(getattr(body, "jaxpr", body), takes):
                return self._call(_distances_by_product, takes, inputs)
            return self.run(body, inputs)
        if name in _UNCHANGED:
            return inputs
        if name == "platform_index":  # The other branches are shaped for XLA.
            return [params["platforms"].index(None)]
        if name == "cond" and not isinstance(inputs[0], Tensor):
            return self.run(params["branches"][inputs[0]], inputs[1:])
        if name not in _REARRANGEMENTS and not any(isinstance(x, Tensor) for x in inputs):
            results = equation.primitive.bind(*inputs, **params)
            return results if equation.primitive.multiple_results else [results]
        if not any(x.size for x in gives):
            return [np.zeros(x.shape) for x in gives]
        if name in _IN_SIMPLER_TERMS:
            return self._call(functools.partial(_IN_SIMPLER_TERMS[name], **params), takes, inputs)
        if name == "scan":
            return self._unrolled(params, takes, gives, inputs)
        if name == "top_k":
            return self._top_k(inputs[0], params.get("axis", -1) % gives[0].ndim, gives[0].shape)
        result = self._operation(name, params, takes, gives[0], inputs)
        if name in _ARITHMETIC and gives[0].dtype == jnp.bfloat16:
            result = self._converted(result, jnp.bfloat16)
        return [result]

    def _unrolled(self, params: Any, takes: Any, gives: Any, inputs: list[Any]) -> list[Any]:
        """Translate a scan's body once for each step."""
        body, steps = params["jaxpr"], range(params["length"])
        # What is scanned has one more axis outside the body than inside.
        num_whole = sum(a.ndim == b.ndim for a, b in zip(takes, body.in_avals, strict=True))
        num_carried = sum(a.ndim == b.ndim for a, b in zip(gives, body.out_avals, strict=True))
        shared = inputs[: num_whole - num_carried]
        carried, scanned = inputs[len(shared) : num_whole], inputs[num_whole:]
        results = {}
        for step in reversed(steps) if params["reverse"] else steps:
            outputs = self.run(body, [*shared, *carried, *(self._row(x, step) for x in scanned)])
            carried = outputs[:num_carried]
            results[step] = [self.reshape(x, (1, *x.shape)) for x in outputs[num_carried:]]
        if not steps:
            return carried + [np.zeros(x.shape) for x in gives[num_carried:]]
        columns = zip(*(results[step] for step in steps), strict=True)
        return carried + [self.concatenate(column, 0) for column in columns]

    def _row(self, x: Value, row: int) -> Value:
        if isinstance(x, Tensor):
            ranges = [slice(row, row + 1, 1), *(slice(None) for _ in x.shape[1:])]
            return self.reshape(self.slice(x, ranges), x.shape[1:])
        if _is_float16(x[row]):
            # A GP's tokens would take twice the room if they were standardised now.
            return self.cast(self.unfolded(x[row].astype(np.float16)), x.dtype)
        return x[row]

    def _operation(self, name: str, params: Any, takes: Any, gives: Any, inputs: list[Any]) -> Any:
        x, shape = inputs[0], takes[0].shape
        match name:
            case "div" if jnp.issubdtype(gives.dtype, np.integer):
                # OpenCV holds whole numbers as floats, so it must be left no remainder.
                multiple = self.elementwise("Sub", x, self.elementwise("Mod", *inputs, fmod=1))
                return self.elementwise("Div", multiple, inputs[1])
            case _ if name in _ELEMENTWISE:
                return self.elementwise(_ELEMENTWISE[name], *inputs)
            case _ if name in _REDUCTIONS:
                return self._reduced(_REDUCTIONS[name], x, params["axes"], gives.shape)
            case "argmax" | "argmin":
                kind = f"Arg{name[3:].title()}"
                return self.cast(self._place(kind, x, params["axes"][0], gives.shape), gives.dtype)
            case "rem":
                return self.elementwise("Mod", *inputs, fmod=1)
            case "select_n" if takes[0].dtype == bool:
                return self.elementwise("Where", x, inputs[2], inputs[1])
            case "convert_element_type":
                is_float = jnp.issubdtype(takes[0].dtype, np.floating)
                if isinstance(x, Tensor) and is_float and jnp.issubdtype(gives.dtype, np.integer):
                    (x,) = self._call(_truncated, takes, inputs)  # OpenCV's Cast does nothing.
                return self._converted(x, gives.dtype)
            case "reshape" | "squeeze":
                if order := params["dimensions"] if name == "reshape" else None:
                    x = self.transpose(x, order)
                return self.reshape(x, gives.shape)
            case "transpose":
                return self.transpose(x, params["permutation"])
            case "broadcast_in_dim":
                sizes = dict(zip(params["broadcast_dimensions"], shape, strict=True))
                x = self.reshape(x, [sizes.get(axis, 1) for axis in range(gives.ndim)])
                return self.broadcast(x, gives.shape)
            case "concatenate":
                return self.concatenate(inputs, params["dimension"])
            case "slice":
                steps = params["strides"] or [1] * len(shape)
                ranges = map(slice, params["start_indices"], params["limit_indices"], steps)
                return self.slice(x, list(ranges))
            case "rev":
                places = np.flip(np.arange(gives.size).reshape(shape), params["dimensions"])
                return self._taken(x, places.astype(np.int32))
            case "pad" if not any(gaps for *_, gaps in params["padding_config"]):
                return self._padded(x, inputs[1], params["padding_config"], gives.shape)
            case "gather":
                plan = shape, params["dimension_numbers"], params["slice_sizes"]
                (places,) = self._call(functools.partial(_places, *plan), takes[1:], inputs[1:])
                return self._taken(x, places)
            case _ if name in _SCATTERS and not isinstance(inputs[1], Tensor):
                return self._scatter(_SCATTERS[name], params["dimension_numbers"], takes, inputs)
            case "dot_general":
                summed, batch = params["dimension_numbers"]
                return self.reshape(self._product(inputs, summed, batch), gives.shape)
            case "triangular_solve" if not isinstance(x, Tensor):
                with jax.enable_x64(True):
                    identity = np.broadcast_to(np.eye(shape[-1]), shape)
                    solve = lax.linalg.triangular_solve_p.bind
                    inverse = np.asarray(solve(np.float64(x), identity, **params), gives.dtype)
                step = 1 if params["left_side"] else -1
                return self._call(jnp.matmul, takes[::step], [inverse, inputs[1]][::step])[0]
            case "conv_general_dilated" if {*params["lhs_dilation"]} == {1}:
                return self._convolution(x, inputs[1], params, gives.shape)
        raise Untranslatable(f"the operation {name}")

    def _converted(self, x: Value, dtype: Any) -> Value:
        """Convert a value. Runtimes cannot compute in bfloat16, so float32 holds its values."""
        if not isinstance(x, Tensor):
            return x.astype(dtype)
        if dtype == jnp.bfloat16:
            return self.cast(self.cast(x, dtype), np.float32)
        return self.cast(x, dtype)

    def _reduced(self, kind: str, x: Tensor, axes: Sequence[int], shape: Shape) -> Tensor:
        """Reduce one axis at a time, since OpenCV gets several wrong."""
        layout = Layout.of(x.shape)
        for axis in sorted(set(axes) & set(layout.axes)):
            given = self.laid_out(x, layout.sizes(x.shape))
            name = self.node(kind, given, [layout.place(axis)], keepdims=1)
            kept = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
            x = Tensor(name, layout.sizes(kept), kept)
        return self.reshape(x, shape)

    def _place(self, kind: str, x: Tensor, axis: int, shape: Shape) -> Tensor:
        layout = Layout.of(x.shape, [axis])
        given = self.laid_out(x, layout.sizes(x.shape))
        name = self.node(kind, given, axis=layout.place(axis), keepdims=1)
        return Tensor(name, layout.sizes((*shape[:axis], 1, *shape[axis:])), shape)

    def _top_k(self, x: Tensor, axis: int, shape: Shape) -> list[Tensor]:
        layout = Layout.of(x.shape, [axis])
        given = [self.laid_out(x, layout.sizes(x.shape)), [shape[axis]]]
        names = self.nodes("TopK", given, 2, axis=layout.place(axis))
        values, places = (Tensor(name, layout.sizes(shape), shape) for name in names)
        return [values, self.cast(places, np.int32)]

    def _padded(self, x: Value, fill: Value, config: Any, shape: Shape) -> Value:
        if isinstance(fill, Tensor):
            raise Untranslatable("padding that depends on the image")
        changed = [axis for axis, widths in enumerate(config) if any(widths)]
        if not changed:
            return x
        layout = Layout.of(x.shape, changed)
        before, after, _ = zip(*(config[axis] for axis in layout.axes), strict=True)
        given = self.laid_out(x, layout.sizes(x.shape))
        name = self.node("Pad", given, [0, *before, 0, *after], fill)
        return Tensor(name, layout.sizes(shape), shape)

    def _taken(self, x: Value, places: Value) -> Tensor:
        """Return `x.ravel()[places]`."""
        size, count = math.prod(x.shape), math.prod(places.shape)
        if isinstance(x, Tensor) and isinstance(places, Tensor):
            flat = self.laid_out(self.for_each_image(x), (size,))
            indices = self.laid_out(self.for_each_image(places), (count,))
            return Tensor(
                self.node("GatherElements", flat, indices, axis=1), (count,), places.shape
            )
        # OpenCV cannot gather along the last axis.
        column, indices = self.laid_out(x, (size, 1)), self.laid_out(places, (count,))
        name = self.node("Gather", column, indices, axis=1 if isinstance(x, Tensor) else 0)
        return Tensor(name, (count, 1), places.shape)

    def _product(self, factors: Sequence[Value], summed: Any, batch: Any) -> Tensor:
        """[batch, left's other axes, summed] @ [batch, summed, right's other axes]."""

        def grouped(side: int) -> Value:
            x, inner = factors[side], summed[side]
            others = [axis for axis in range(len(x.shape)) if axis not in (*inner, *batch[side])]
            groups = [batch[side], inner, others] if side else [batch[side], others, inner]
            sizes = [math.prod(x.shape[axis] for axis in axes) for axes in groups]
            return self.reshape(self.transpose(x, [a for axes in groups for a in axes]), sizes)

        return self.matmul(grouped(0), grouped(1))

    def _convolution(self, maps: Value, filters: Value, params: Any, shape: Shape) -> Tensor:
        if isinstance(filters, Tensor):
            raise Untranslatable("filters that depend on the image")
        of_maps, of_filters, of_result = params["dimension_numbers"]
        maps, shape = self.transpose(maps, of_maps), tuple(shape[axis] for axis in of_result)
        # An image's several maps join the batch for the time being.
        given = self.laid_out(maps, maps.shape[1:])
        name = self.node(
            "Conv",
            given,
            filters.transpose(of_filters),
            kernel_shape=[filters.shape[axis] for axis in of_filters[2:]],
            strides=params["window_strides"],
            pads=np.transpose(params["padding"]).ravel().tolist(),
            dilations=params["rhs_dilation"],
            group=params["feature_group_count"],
        )
        result = Tensor(name, shape[1:], shape)
        if shape[0] != 1:
            result = Tensor(self.node("Reshape", name, [-1, *shape]), shape, shape)
        return self.transpose(result, np.argsort(of_result).tolist())

    def _scatter(self, reduction: str, numbers: Any, takes: Any, inputs: list[Any]) -> Tensor:
        """It writes where the gather with the same dimension numbers reads."""
        shape, single = takes[0].shape, numbers.inserted_window_dims + numbers.operand_batching_dims
        window = (takes[2].shape[axis] for axis in numbers.update_window_dims)
        sizes = [1 if axis in single else next(window) for axis in range(len(shape))]
        plan = functools.partial(_places, shape, lax.GatherDimensionNumbers(*numbers), sizes)
        (places,) = self._call(plan, takes[1:2], inputs[1:2])
        tensors = map(self.for_each_image, (inputs[0], places, inputs[2]))
        flat = [self.laid_out(x, (math.prod(x.shape),)) for x in tensors]
        name = self.node("ScatterElements", *flat, axis=1, reduction=reduction)
        return Tensor(name, (math.prod(shape),), shape)
