"""Draw synthetic images from a run's generator, with the classes taking turns.

    python -m launch.sample --workdir=DIR --count=N --output=FILE.npz

An .npz holds x_train (uint8), y_train and class_names. A .png has a row for each class. With
--backbone, it prints the samples' kernel distance, precision and recall against held-out images.
"""

import json
from collections.abc import Sequence

import numpy as np
from absl import flags

from launch.data.arrays import Split
from launch.inference import sample_quality
from launch.runs import kinds
from launch.runtime import command
from launch.runtime.console import UserError, notice
from launch.training.sample_watch import one_of_each
from launch.workdir import folder, outputs
from launch.workdir.grids import write_grid
from launch.workdir.outputs import Output


def main(arguments: Sequence[str]) -> None:
    values = flags.FlagValues()
    workdir = folder.define_flags(values)
    output = Output(values, "An .npz or a .png file.", ".npz", ".png")
    count = flags.DEFINE_integer(
        "count", 100, "How many images to draw, in all classes together.", 1, flag_values=values
    )
    seed = flags.DEFINE_integer(
        "seed", 0, "The seed of the generator's noise.", 0, 2**31 - 1, flag_values=values
    )
    backbone = flags.DEFINE_string(
        "backbone",
        None,
        "A pretrained network by which to score the samples, such as facebook/dinov2-small.",
        values,
    )
    command.parse(values, arguments, __doc__)
    output.require_free(workdir())
    if output.path.suffix.lower() == ".png":
        outputs.require_outside_data(output.path, "--output", workdir())

    trained = kinds.load(workdir())
    if (sampler := trained.model.sampler) is None:
        raise UserError("This run has no generator. Samples come from gmcem and acgan runs.")
    labels = np.arange(count.value, dtype=np.int32) % len(trained.class_names)
    if sampler.needs_images:
        sources = one_of_each(labels, trained.own_data().train.split, seed.value)
    else:
        sources = Split(np.broadcast_to(np.uint8(0), (count.value, *trained.image_shape)), labels)
    samples = sampler.draw(seed.value, sources)
    with output.opened() as file:
        if output.path.suffix.lower() == ".png":
            write_grid(samples, file)
        else:
            names = np.array(trained.class_names)
            np.savez(file, x_train=samples.images, y_train=samples.labels, class_names=names)
    notice(f"Wrote {count.value:,} samples to {output.path}.")
    if backbone.value is not None:
        scores = sample_quality.scores(samples, trained.own_data(), backbone.value)
        print(json.dumps(scores, indent=2))


if __name__ == "__main__":
    command.run(main)
