"""The generators' tutorial, in the launcher."""

import re

import numpy as np
import pytest

from launch import predictor, sample
from tests.commands import running


@pytest.mark.slow
def test_the_tutorials_config_trains_predicts_and_samples(stripes, tmp_path):
    page = (running.ROOT / "docs/tutorials/own_generator.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (config := tmp_path / "mine.py").write_text("\n".join([*blocks[:2], blocks[-1]]))
    running.train(config, stripes, workdir := tmp_path / "run")
    assert "authenticator_loss" not in running.logged(workdir)[-1]
    assert predictor.load(workdir)(np.zeros((2, 8, 8, 1), np.uint8)).shape == (2, 3)
    sample.main([f"--workdir={workdir}", "--count=6", f"--output={tmp_path / 'samples.npz'}"])
    assert np.load(tmp_path / "samples.npz")["y_train"].tolist() == [0, 1, 2] * 2


@pytest.mark.slow
def test_frozen_warps_stay_as_they_start(stripes, tmp_path):
    running.train("small_gmcem_warp", stripes, tmp_path / "run", frozen_generator=True)
    warps = running.saved_state(tmp_path / "run").generator
    assert warps.state["step"] == running.QUICK["steps"]
    assert not any(np.any(leaf) for leaf in vars(warps.params).values())
