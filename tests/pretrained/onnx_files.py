"""Tiny ONNX image models, in the forms that exporters write."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

WIDTH, PATCH = 6, 4
WEIGHTS = np.float32(np.random.RandomState(0).randn(WIDTH, 3, PATCH, PATCH)) / 7
MEAN, DEVIATION = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]
METADATA = {"image_mean": str(MEAN), "image_std": str(DEVIATION)}


def patches(pixels):
    """What the output `maps` holds, with its channels last, for pixels as the file takes them."""
    count, height, width, channels = pixels.shape
    cut = pixels.reshape(count, height // PATCH, PATCH, width // PATCH, PATCH, channels)
    return np.tanh(np.einsum("nipjqc,dcpq->nijd", cut, WEIGHTS[:, :channels]))


def _node(kind, inputs, output, **attributes):
    return helper.make_node(kind, inputs.split(), [output], name=output, **attributes)


NODES = [
    # ONNX Runtime would copy a convolution's constant weights, and this leaves them in their file.
    _node("ReduceMax", "pixels", "brightest", keepdims=0),
    _node("Sub", "brightest brightest", "nothing"),
    _node("Add", "weights nothing", "filters"),
    _node("Conv", "pixels filters", "embedded", strides=[PATCH, PATCH]),
    _node("Tanh", "embedded", "maps"),
    _node("Transpose", "maps", "maps_last", perm=[0, 2, 3, 1]),
    _node("Reshape", "maps_last flat", "grid"),
    _node("ReduceMax", "grid", "class_token", axes=[1]),
    _node("Neg", "class_token", "register"),
    _node("Concat", "class_token register register grid", "tokens", axis=1),
    _node("Flatten", "class_token", "vector"),
    _node("GlobalMaxPool", "maps", "pooled"),
    _node("MatMul", "vector head", "logits"),
    _node("MaxPool", "maps", "coarse", kernel_shape=[2, 2], strides=[2, 2]),
    _node("Conv", "coarse narrowing", "narrow"),
    # Faults of an export.
    _node("Reshape", "grid for_one_size", "traced_size"),
    _node("Reshape", "grid for_one_image", "traced_batch"),
    _node("ReduceMean", "maps", "batch_mean", axes=[0, 2, 3]),
    _node("Sub", "maps batch_mean", "training"),
    _node("RandomNormalLike", "maps", "random"),
    _node("Log", "maps", "not_finite"),
    _node("Mul", "maps million", "huge"),
    _node("ArgMax", "logits", "label", axis=1),
    _node("DynamicQuantizeLinear", "maps", "levels"),
    _node("DequantizeLinear", "levels scale zero", "quantised"),
]
NODES[-2].output.extend(["scale", "zero"])


def write(
    path,
    outputs="maps",
    shape=("n", 3, "h", "w"),
    dtype=np.float32,
    metadata=METADATA,
    weights=WEIGHTS,
    external=False,
    more_inputs=(),
):
    """Write the model that gives those `outputs`, and return its path as text."""
    is_last, kind = shape[-1] in (1, 3), helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    nodes = [
        _node("Cast", "images", "floats", to=TensorProto.FLOAT),
        _node("Transpose", "floats", "pixels", perm=[0, 3, 1, 2] if is_last else [0, 1, 2, 3]),
    ]
    needed, kept = set(outputs.split()), []
    for node in reversed(NODES):
        if needed & set(node.output):
            needed |= set(node.input)
            kept.insert(0, node)
    weights = weights[:, :1] if 1 in shape[1:] else weights
    arrays = {
        "weights": weights / np.float32(255 if dtype == np.uint8 else 1),
        "flat": np.array([0, -1, WIDTH]),
        "for_one_size": np.array([0, 16, WIDTH]),
        "for_one_image": np.array([1, 16, WIDTH]),
        "head": np.eye(WIDTH, 5, dtype=np.float32),
        "narrowing": np.eye(4, WIDTH, dtype=np.float32)[..., None, None],
        "million": np.float32(1e6),
    }
    graph = helper.make_graph(
        nodes + kept,
        "tiny",
        [helper.make_tensor_value_info(name, kind, shape) for name in ("images", *more_inputs)],
        [helper.make_empty_tensor_value_info(name) for name in outputs.split()],
        [numpy_helper.from_array(x, name) for name, x in arrays.items() if name in needed],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, metadata)
    data = path.with_name(f"{path.name}.data")
    data.unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=external, location=data.name, size_threshold=500)
    return str(path)
