"""Download and prepare a data set, so that a later job does not hold its devices meanwhile.

    python -m launch.fetch --data=cifar100

It uses no accelerator. Run it with the job's BDA_JAX_CACHE, on a machine with a network.
"""

from collections.abc import Sequence

from absl import flags

from launch.data import sources
from launch.runtime import command


def main(arguments: Sequence[str]) -> None:
    values = flags.FlagValues()
    source = flags.DEFINE_string(
        "data", None, "The name of a set in TensorFlow Datasets.", values, required=True
    )
    command.parse(values, arguments, __doc__)
    splits = sources.read(source.value).splits
    sizes = ", ".join(f"{len(split.images):,} {name}" for name, split in splits.items())
    print(f"{source.value} is ready: {sizes} images.")


if __name__ == "__main__":
    command.run(main)
