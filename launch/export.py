"""Write a run's classifier as one file, which `jax.export` loads and runs at any batch size.

    python -m launch.export --workdir=DIR --output=FILE

`jax.export.deserialize(bytearray(contents)).call(images)` takes uint8 images [N, H, W, C], of the
size that the run trained at, and gives their probabilities [N, K], or from a model of anomalies
their novelty [N].
"""

from collections.abc import Sequence

import jax
import numpy as np
from absl import flags

from launch.inference.predictor import Predictor
from launch.runtime import command
from launch.runtime.console import UserError, notice
from launch.workdir import folder
from launch.workdir.outputs import Output


def main(arguments: Sequence[str]) -> None:
    values = flags.FlagValues()
    workdir, output = folder.define_flags(values), Output(values, "The file to write.")
    platforms = flags.DEFINE_list(
        "platforms", None, "Any of cpu, cuda, rocm and tpu; by default, this machine's.", values
    )
    command.parse(values, arguments, __doc__)
    if unknown := set(platforms.value or ()) - {"cpu", "cuda", "rocm", "tpu"}:
        raise UserError(f"--platforms takes cpu, cuda, rocm and tpu, given {min(unknown)!r}.")
    output.require_free(workdir())

    classifier = Predictor.load(workdir())
    (batch,) = jax.export.symbolic_shape("batch")
    images = jax.ShapeDtypeStruct((batch, *classifier.image_shape), np.uint8)
    exported = jax.export.export(jax.jit(classifier), platforms=platforms.value)(images)
    with output.opened() as file:
        file.write(exported.serialize())
    outputs = f"its columns are the class_names in {workdir().config_file}"
    if classifier.finds_anomalies:
        outputs = f"gives their novelty, whose threshold is in {workdir().result_file}"
    notice(
        f"Wrote {output.path}, for {' and '.join(exported.platforms)}. It takes uint8 images "
        f"[N, {', '.join(map(str, classifier.image_shape))}], and {outputs}."
    )


if __name__ == "__main__":
    command.run(main)
