"""A released run finds its images again in a folder that a new run would read otherwise."""

import numpy as np
import pytest
import tifffile

from launch.data import further, manifest, splits
from launch.runs import run
from launch.runtime.console import UserError
from launch.workdir.folder import Workdir
from launch.workdir.migrations import discoveries
from launch.workdir.own_data import Begun, OwnData
from tests.format_1 import write

FINGERPRINT = "1f2bffe0216de02835927cd794b3e1296ee3eec2481dd7b80eb03c08b6044380"
"""What release 0.1.0 gave for `write_folder`."""
FORM = {"image_shape": (8, 8, 3), "pixel_range": (0, 255)}


def write_folder(folder):
    """Four bands of 16 bits, masks, a table of other labels, and a format that was not read."""
    pixels = np.random.RandomState(0).randint(1 << 16, size=(12, 8, 8, 4)).astype(np.uint16)
    names = [f"{'ab'[row % 2]}/{'masks' if row > 9 else 'images'}/{row}.tif" for row in range(12)]
    for name, image in zip(names, pixels, strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(folder / name, image, photometric="rgb", extrasamples=[0])
    rows = (f"{name},{'xyz'[row % 3]}\n" for row, name in enumerate(names[:10]))
    (folder / "train.csv").write_text("file,label\n" + "".join(rows))
    (folder / "a" / "other.avif").touch()
    return folder


def test_a_released_run_reads_its_folder_as_the_release_did(tmp_path):
    folder = write_folder(tmp_path / "data")
    chosen = run.choose("small_plain", {"data": str(folder)})
    new = run.load_data(chosen, None).description
    assert (new.class_names, new.image_shape) == (("x", "y", "z"), (8, 8, 4))

    like = Workdir(write.SAVED / "gp").read().data
    like = like._replace(**FORM, class_names=("a", "b"), fingerprint=FINGERPRINT)
    old = discoveries.matching(chosen.config, splits.Reading(splits.load), like, 1, None, None)
    listed = manifest.serialised(old, chosen.config).decode()
    again = OwnData(
        chosen.config, splits.Reading(splits.load), begun=Begun(like, 1, listed)
    ).resume()
    assert again.train.ids.tolist() == old.train.ids.tolist()
    _, predicted = further.unlabelled(str(folder / old.train.ids[0]), like)
    np.testing.assert_array_equal(predicted, old.train.images[:1])
    with pytest.raises(UserError, match="expected images of 3 channels"):
        further.unlabelled(str(folder / old.train.ids[0]), like._replace(decoder=4))
