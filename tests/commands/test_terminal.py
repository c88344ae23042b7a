"""What `launch.train` shows a person, and what it gives a pipe."""

import json
import re
import sys

import numpy as np
import pytest

from launch import predictor
from tests.commands import running


def test_a_terminal_gets_progress_and_a_summary_and_a_pipe_the_json(tmp_path, capsys, monkeypatch):
    images = np.random.default_rng(0).integers(256, size=(150, 4, 4), dtype=np.uint8)
    labels, data, workdir = np.arange(150) % 10, tmp_path / "ten.npz", tmp_path / "run"
    np.savez(
        data, x_train=images[:100], y_train=labels[:100], x_test=images[100:], y_test=labels[100:]
    )
    with monkeypatch.context() as patch:
        patch.setattr(sys.stdout, "isatty", lambda: True)
        result = running.train("small_plain", data, workdir, near_copies=False)
    printed, said = capsys.readouterr()
    assert printed == ""
    assert re.search(r"Parameters: classifier \d+,\d{3}\.", said)
    assert re.search(r"6/6, epoch 0\.7, rate \S+, [\d,]+ images/s, val error \d+\.\d%", said)
    assert f"top-5 error {result['top_5_error']:.1%}" in said

    probs = np.asarray(predictor.load(workdir)(images[100:, ..., None]))
    ranks = (probs > probs[np.arange(50), labels[100:], None]).sum(axis=1)
    assert result["top_5_error"] == pytest.approx(np.mean(ranks >= 5))

    again = running.train("small_plain", data, workdir, near_copies=False)
    assert json.loads(capsys.readouterr().out) == again
