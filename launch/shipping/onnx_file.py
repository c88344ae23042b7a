"""A function of uint8 images as an ONNX model, for any batch size, checked against itself."""

import importlib.util
import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import onnx
from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from launch.runtime.console import UserError, notice
from launch.shipping.graph import Tensor, declared
from launch.shipping.limits import require_small
from launch.shipping.translation import Translation, Untranslatable

_OPSET, _IR_VERSION = 18, 8
_TOLERANCE = 1e-3
Outputs = Callable[[Any], dict[str, Any]]


def _refusal(cause: str) -> UserError:
    return UserError(
        f"This model cannot be written as ONNX: {cause}. An --output that does not end in .onnx "
        "writes a jax.export file, which takes any model."
    )


def _is_random(jaxpr: Any) -> bool:
    return any(
        "random" in equation.primitive.name
        or any(map(_is_random, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


def _model(function: Outputs, image_shape: tuple[int, ...]) -> onnx.ModelProto:
    """A loop over the images, since the models tile their work by the batch's size."""
    image = jax.ShapeDtypeStruct(image_shape, np.uint8)
    traced, shapes = jax.make_jaxpr(
        lambda image: {name: x[0] for name, x in function(image[None]).items()}, return_shape=True
    )(image)
    jaxpr, _ = dce_jaxpr(traced.jaxpr, [True] * len(shapes), instantiate=True)
    if _is_random(jaxpr):
        raise _refusal("its predictions are sampled, as with a variational GP or dropout_samples")
    graph, body = Translation(), traced.replace(jaxpr=jaxpr)
    try:
        results = graph.scan(
            lambda own: graph.run(body, own), [], [Tensor("images", 0)], [image], body.out_avals
        )
    except Untranslatable as error:
        raise _refusal(f"it uses {error}, which is not translated") from None
    require_small(sum(x.ByteSize() for x in graph.constants.values()))
    # JAX sorts a dictionary's keys, which puts novelty first.
    outputs = [declared(name, x.dtype, ["N", *x.shape]) for name, x in shapes.items()][::-1]
    whole = graph.closed(
        results[::-1], [declared("images", image.dtype, ["N", *image_shape])], outputs
    )
    whole.initializer.extend(graph.constants.values())
    versions: Any = {"opset_imports": [onnx.helper.make_opsetid("", _OPSET)]}
    return onnx.helper.make_model(
        whole, ir_version=_IR_VERSION, producer_name="bda-jax", **versions
    )


def _check(contents: bytes, function: Outputs, image_shape: tuple[int, ...]) -> None:
    """On noise, on smooth waves, and on a mix of the two."""
    onnx.checker.check_model(contents)
    if not importlib.util.find_spec("onnxruntime"):
        notice("Warning: onnxruntime is not installed, so the file's results are not checked.")
        return
    noise = np.random.RandomState(0).rand(*image_shape)
    waves = np.sin(np.indices(image_shape).sum(axis=0) * 5 / image_shape[0]) ** 2
    images = (255 * np.stack([noise, waves, noise * waves])).astype(np.uint8)
    expected, runtime = function(images), importlib.import_module("onnxruntime")
    try:
        found = runtime.InferenceSession(contents).run([*expected], {"images": images})
    except Exception as error:  # Its errors share no base class.
        raise _refusal(f"ONNX Runtime says {error}") from None
    for (name, right), given in zip(expected.items(), found, strict=True):
        if not np.allclose(given, right, _TOLERANCE, _TOLERANCE):
            raise _refusal(f"its {name} would differ by {np.abs(given - right).max():.2g}")


def serialised(function: Outputs, image_shape: tuple[int, ...], metadata: dict[str, Any]) -> bytes:
    """`function` gives the outputs by name. Each value of `metadata` is stored as JSON."""
    model = _model(function, image_shape)
    onnx.helper.set_model_props(model, {key: json.dumps(x) for key, x in metadata.items()})
    _check(contents := model.SerializeToString(), function, image_shape)
    return contents
