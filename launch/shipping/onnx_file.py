"""A function of uint8 images as an ONNX model: a plain graph, for any batch size."""

import json
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import onnx
from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from launch.runtime.console import UserError
from launch.shipping.translation import Translation, Untranslatable

_OPSET, _IR_VERSION = 18, 8
Outputs = Callable[[Any], dict[str, Any]]


def refusal(cause: str) -> UserError:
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


def translated(
    function: Outputs, image_shape: tuple[int, ...], metadata: dict[str, Any]
) -> onnx.ModelProto:
    """Translate a function that gives its outputs by name, and store each of `metadata` as JSON.

    It is traced for one image, since the models tile their work by the batch's size.
    """
    image = jax.ShapeDtypeStruct(image_shape, np.uint8)

    def of_one(image: Any) -> dict[str, Any]:
        # JAX would sort a plain dictionary's keys.
        return OrderedDict((name, x[0]) for name, x in function(image[None]).items())

    traced, shapes = jax.make_jaxpr(of_one, return_shape=True)(image)
    jaxpr, _ = dce_jaxpr(traced.jaxpr, [True] * len(shapes), instantiate=True)
    if _is_random(jaxpr):
        raise refusal("its predictions are sampled, as with a variational GP or dropout_samples")
    graph = Translation(image_shape)
    try:
        results = graph.run(traced.replace(jaxpr=jaxpr), [graph.images])
    except Untranslatable as error:
        raise refusal(f"it uses {error}, which is not translated") from None
    model = onnx.helper.make_model(
        graph.finished(dict(zip(shapes, results, strict=True))),
        ir_version=_IR_VERSION,
        opset_imports=[onnx.helper.make_opsetid("", _OPSET)],
        producer_name="bda-jax",
    )
    onnx.helper.set_model_props(model, {key: json.dumps(x) for key, x in metadata.items()})
    return model
