"""A failure here means that users' workdirs no longer open. Mend the code, not the saved files."""

import shutil

import numpy as np
import pytest

from tests.format_3 import write


@pytest.mark.parametrize("name", write.RUNS)
def test_a_saved_run_predicts_as_it_did(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(write.SAVED, tmp_path / "saved"))
    write.second.write_backbone()
    found = write.outputs(name)
    with np.load(f"{name}_outputs.npz") as expected:
        for key, values in expected.items():
            if values.dtype != bool:
                np.testing.assert_allclose(found[key], values, rtol=0.02, atol=1e-3)
            else:  # Rounding may take an image across a threshold.
                assert np.sum(found[key] != values) <= 1
