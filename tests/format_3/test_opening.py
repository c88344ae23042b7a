"""A failure here means that users' workdirs no longer open. Mend the code, not the saved files."""

import shutil

import numpy as np
import pytest

from tests.format_3 import write


@pytest.mark.parametrize("name", write.RUNS)
def test_a_saved_run_predicts_as_it_did(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(write.SAVED, tmp_path / "saved"))
    write.write_backbone()
    found = write.outputs(name)
    with np.load(f"{name}_outputs.npz") as expected:
        for key in "log_probs", "epistemic", "novelty":
            np.testing.assert_allclose(found[key], expected[key], rtol=0.02, atol=1e-3)
        for key in "is_novel", "label_set":  # Rounding may take an image across a threshold.
            assert np.sum(found[key] != expected[key]) <= 1
