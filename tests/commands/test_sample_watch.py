import types

import numpy as np
import pytest

from launch.data.arrays import Split
from launch.data.examples import Dataset, Examples
from launch.training.sample_watch import SampleWatch
from launch.workdir.folder import Workdir
from tests import tiny

NAMES = "top", "middle", "bottom"


@pytest.mark.parametrize("collapsed", [[], [1], [0, 1, 2]])
def test_collapsed_classes_are_named_and_lose_their_labels(collapsed, tmp_path, capsys):
    def sample(state, split):
        is_blank = np.isin(split.labels, collapsed)[:, None, None, None]
        return Split(np.where(is_blank, 0, split.images), split.labels)

    def log_probs(state, images):
        """The bright third of the rows, or a fourth class if there is none."""
        thirds = images[:, [0, 4, 7]].mean(axis=(2, 3))
        return np.pad(thirds, [(0, 0), (0, 1)], constant_values=1)

    def start(state, split):
        samples = sample(state, split)
        return lambda: (samples, log_probs(state, samples.images).argmax(axis=1))

    model = types.SimpleNamespace(
        task=types.SimpleNamespace(num_classes=3),
        sample_starter=lambda: start,
    )
    images, labels = tiny.stripes(60)
    train, description = (
        Examples.of(images[..., None], labels),
        types.SimpleNamespace(class_names=NAMES),
    )
    figures = SampleWatch(model, Dataset(train, None, None, description), Workdir(tmp_path)).look(
        None, 1
    )()
    alive = pytest.approx(1 - len(collapsed) / 3, abs=0.02)
    assert figures == {"sample_diversity": alive, "sample_accuracy": alive}
    warning = capsys.readouterr().err
    assert [k for k, name in enumerate(NAMES) if repr(name) in warning] == collapsed
