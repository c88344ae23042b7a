"""Write a run's model as one file, for uint8 images [N, H, W, C] and any N.

    python -m launch.export --workdir=DIR --output=model.onnx

An ONNX file gives `probabilities` and `novelty`. Its metadata has the class names, the thresholds
and the way to prepare an image. Any other name writes a `jax.export` file, which gives the
probabilities, with that metadata beside it in NAME.json. A model of anomalies gives only novelty.
"""

import copy
import dataclasses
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
from launch.shipping.limits import require_small
from launch.workdir import folder
from launch.workdir.outputs import Output

_OTHER_FORMATS = (
    ".ckpt .engine .gguf .h5 .hdf5 .joblib .keras .mlmodel .mlpackage .npy .npz .ort .pb .pickle "
    ".pkl .pt .pt2 .pte .pth .safetensors .tf .tflite .torchscript .trt .xml"
)


def _as_onnx(trained: Trained, about: dict[str, Any]) -> bytes:
    from launch.shipping import onnx_file

    if trained.record.task.dtype != np.float32:
        notice("The model is bfloat16 and the file float32, so their results differ a little.")
        chosen = trained.record.choice
        chosen = chosen._replace(config=dataclasses.replace(chosen.config, precision="float32"))
        model = copy.copy(trained.model)  # Without what is compiled.
        model.record = trained.record._replace(choice=chosen)
        trained = dataclasses.replace(trained, model=model)
    return onnx_file.serialised(trained.exported, trained.image_shape, about)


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
    require_small(len(exported.mlir_module_serialized))
    notice(f"The jax.export file is for {' and '.join(exported.platforms)}.")
    return exported.serialize()


def main(arguments: Sequence[str]) -> None:
    values = flags.FlagValues()
    workdir = folder.define_flags(values)
    output = Output(values, "A .onnx file, or another name for a jax.export file.")
    platforms = flags.DEFINE_list(
        "platforms", None, "For jax.export: cpu, cuda, rocm, tpu. By default, this one.", values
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
    if is_onnx and not importlib.util.find_spec("onnx"):
        raise UserError(f"The output is ONNX. {extras.how_to_install('onnx', 'Writing')}")
    outputs = [output] if is_onnx else [output, output.beside(".json")]
    for each in outputs:
        each.require_free(workdir())

    trained = kinds.load(workdir())
    about = metadata.describe(trained)
    model = _as_onnx(trained, about) if is_onnx else _as_jax(trained, platforms.value)
    for each, contents in zip(outputs, [model, json.dumps(about, indent=2).encode()], strict=False):
        with each.opened() as file:
            file.write(contents)
    notice(
        f"Wrote {' and '.join(str(each.path) for each in outputs)}. The model takes uint8 images "
        f"[N, {', '.join(map(str, trained.image_shape))}]."
    )


if __name__ == "__main__":
    command.run(main)
