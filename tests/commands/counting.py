"""A process of `launch.train` that fits a few configs, and prints the work that it did for each."""

import contextlib
import json
import os
import sys
from pathlib import Path
from unittest import mock

import jax

from launch.data import decoding, limits
from launch.features.encoders import TokenEncoder
from launch.runs import run
from launch.workdir.folder import Workdir
from tests.commands import on_loopback

GRID_NAME = "small_tick_grid"
GRID = {"num_inducing": 4, "grid_size": 2, "batch_size": 5, "ridge": 0.1, "checkpoint_every": 3}
real_train = run.train


@contextlib.contextmanager
def counted():
    """Yield the names of the files that are opened and decoded, and the encoded images' digests."""
    work = {"opened": [], "decoded": [], "encoded": []}

    def noting(what, usual):
        def noted(pictures, row, *rest, **keywords):
            work[what].append(Path(pictures.places[row]).name)
            return usual(pictures, row, *rest, **keywords)

        return noted

    def computed(self, images, digests, usual=TokenEncoder.computed):
        work["encoded"] += digests.tolist()
        return usual(self, images, digests)

    with (
        mock.patch.object(decoding, "header", noting("opened", decoding.header)),
        mock.patch.object(decoding, "pixels", noting("decoded", decoding.pixels)),
        mock.patch.object(TokenEncoder, "computed", computed),
    ):
        yield work


def train_in_each_layout(chosen, workdir, overwrite):
    number, grid = jax.process_index(), run.choose(GRID_NAME, GRID | {"data": chosen.config.data})
    layouts = {
        "memory": (chosen, f"own {number}", 1 << 40),
        "apart": (chosen, f"apart {number}", 0),
        "shared": (chosen, "shared", 0),
        "again": (grid, "shared", 0),
    }
    for name, (each, cache, most) in layouts.items():
        os.environ["BDA_JAX_CACHE"] = str(workdir.path.with_name(cache))
        with mock.patch.object(limits, "is_large", most.__lt__), counted() as work:
            trained = real_train(each, Workdir(workdir.path / name))
        print("Work:", json.dumps([name, work]), file=sys.stderr)
    return trained


if __name__ == "__main__":
    run.train = train_in_each_layout
    on_loopback.main()
