"""A failure here means that users' workdirs no longer open. Mend the code, not the saved files."""

import shutil

import jax
import numpy as np
import pytest

from launch.workdir import trees
from launch.workdir.migrations.fits import upgraded
from tests.format_3 import write, write_named


@pytest.mark.parametrize("name", write_named.RUNS)
def test_a_saved_run_with_class_names_predicts_as_it_did(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(write_named.SAVED, tmp_path / "saved"))
    write_named.write_backbones()
    found = write_named.outputs(name)
    with np.load(f"{name}_outputs.npz") as expected:
        for key, values in expected.items():
            np.testing.assert_allclose(found[key], values, atol=3e-3 * abs(values).max())


@pytest.mark.parametrize("name", write_named.RUNS)
def test_an_upgraded_fit_is_saved_and_upgraded_again_unchanged(name, tmp_path):
    once = upgraded(trees.read(write_named.SAVED / name / "model.npz").fitted.fit)
    trees.write(tmp_path / "again.npz", once)
    twice = upgraded(trees.read(tmp_path / "again.npz"))
    assert "repeats" not in vars(once)
    assert jax.tree.all(jax.tree.map(np.array_equal, once, twice))


def test_a_released_model_of_anomalies_has_no_outliers():
    fit = trees.read(write.SAVED / "anomaly" / "model.npz").fitted.fit
    assert len(upgraded(upgraded(fit)).outliers) == 0
