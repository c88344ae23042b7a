"""Write a run's model as one file, for uint8 images [N, H, W, C] and any N.

    python -m launch.export --workdir=DIR --output=model.onnx

An ONNX file gives `probabilities` and `novelty`. Its metadata has the class names, the thresholds
and the way to prepare an image. It is written only if its results agree with the model's.

Any other name writes a `jax.export` file, which gives the probabilities, with that metadata beside
it in NAME.json. A model of anomalies gives only novelty. A regression gives value, deviation and
novelty, and its metadata has the factors that turn a deviation into an interval.
"""

import importlib.util
import json
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from absl import flags

from launch.data import extras
from launch.inference.trained import Trained
from launch.runs import kinds
from launch.runtime import command
from launch.runtime.console import UserError, notice
from launch.shipping import metadata
from launch.workdir import folder
from launch.workdir.outputs import Output

_OTHER_FORMATS = (
    ".ckpt .engine .gguf .h5 .hdf5 .joblib .keras .mlmodel .mlpackage .npy .npz .ort .pb .pickle "
    ".pkl .pt .pt2 .pte .pth .safetensors .tf .tflite .torchscript .trt .xml"
)
_MOST_BYTES = 2**31 - 2**24
"""Protocol Buffers and FlatBuffers stop at 2 GiB, and the weights are not all that a file holds."""


def _require_small(num_bytes: int) -> None:
    if num_bytes > _MOST_BYTES:
        raise UserError(
            f"The model takes {num_bytes / 2**30:.2f} GiB, and an exported file must be under 2 "
            "GiB. Train with a smaller backbone or network, or a lower config.num_inducing."
        )


def _as_onnx(trained: Trained, about: dict[str, Any], source: str | None) -> bytes:
    from launch.shipping import agreement, onnx_file

    model = onnx_file.translated(trained.exported, trained.image_shape, about)
    _require_small(sum(weights.ByteSize() for weights in model.graph.initializer))
    contents = model.SerializeToString()
    agreement.check(contents, trained, source)
    return contents


def _as_jax(trained: Trained, platforms: list[str] | None) -> bytearray:
    (batch,) = jax.export.symbolic_shape("batch")
    images = jax.ShapeDtypeStruct((batch, *trained.image_shape), np.uint8)
    # Each operation would otherwise carry the paths of the source files that made it.
    frames = jax.config.values[option := "jax_traceback_in_locations_limit"]
    jax.config.update(option, 0)
    try:
        exported = jax.export.export(jax.jit(trained), platforms=platforms)(images)
    finally:
        jax.config.update(option, frames)
    _require_small(len(exported.mlir_module_serialized))
    notice(f"The jax.export file is for {' and '.join(exported.platforms)}.")
    return exported.serialize()


def main(arguments: Sequence[str]) -> None:
    values = flags.FlagValues()
    workdir = folder.define_flags(values)
    output = Output(values, "A .onnx file, or another name for a jax.export file.")
    platforms = flags.DEFINE_list(
        "platforms",
        None,
        "Where a jax.export file may run: any of cpu, cuda, rocm and tpu. By default, this "
        "machine's platform.",
        values,
    )
    data = flags.DEFINE_string(
        "data", None, "The images on which an ONNX file is compared with the model.", values
    )
    command.parse(values, arguments, __doc__)
    if unknown := set(platforms.value or ()) - {"cpu", "cuda", "rocm", "tpu"}:
        raise UserError(f"--platforms takes cpu, cuda, rocm and tpu, given {min(unknown)!r}.")
    if (suffix := output.path.suffix.lower()) in _OTHER_FORMATS.split():
        raise UserError(
            f"A {suffix} file cannot be written. Give --output a name that ends in .onnx for ONNX, "
            "or in .jax for a jax.export file."
        )
    if (is_onnx := suffix == ".onnx") and platforms.value:
        raise UserError("--platforms is for a jax.export file. An ONNX file runs on any.")
    if data.value and not is_onnx:
        raise UserError(
            "--data is for checking an ONNX file. A jax.export file is the model itself."
        )
    if is_onnx and not all(map(importlib.util.find_spec, ["onnx", "onnxruntime"])):
        raise UserError(f"The output is ONNX. {extras.how_to_install('onnx', 'Writing')}")
    outputs = [output] if is_onnx else [output, output.beside(".json")]
    for each in outputs:
        each.require_free(workdir())

    trained = kinds.load(workdir())
    if getattr(trained.record.choice.config, "has_onnx_backbone", False):
        raise UserError(
            "A model on an ONNX backbone cannot be exported, since ONNX Runtime runs that part, "
            "outside JAX. Deploy the workdir with the backbone's file, and use launch.predictor."
        )
    about = metadata.describe(trained)
    model = _as_onnx(trained, about, data.value) if is_onnx else _as_jax(trained, platforms.value)
    for each, contents in zip(outputs, [model, json.dumps(about, indent=2).encode()], strict=False):
        with each.opened() as file:
            file.write(contents)
    notice(
        f"Wrote {' and '.join(str(each.path) for each in outputs)}. The model takes uint8 images "
        f"[N, {', '.join(map(str, trained.image_shape))}]."
    )


if __name__ == "__main__":
    command.run(main)
