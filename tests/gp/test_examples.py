import runpy
from pathlib import Path

import numpy as np
import pytest

from bda_jax import kernels

ROOT = Path(__file__).parents[2]


def load(name):
    return runpy.run_path(str(ROOT / "examples" / f"gp_{name}.py"))


# The targets are -1 and 1, so predicting their mean has a root mean square error of 1.


def test_flax():
    result = load("flax")["main"]()
    assert result["test_accuracy"] > 0.95
    assert abs(result["lengthscale"] - 1) > 0.01


def test_tinygp_gives_the_evidence_of_the_plain_formula():
    pytest.importorskip("tinygp")
    example = load("tinygp")
    result = example["main"]()
    images, labels = example["noisy_bars"](48)
    x, y = images[:24], 2.0 * labels[:24] - 1
    covariance = np.float64(kernels.PatchSum(kernels.RBF(100.0), 3)(x, x)) + 0.01 * np.eye(24)
    fit, size = y @ np.linalg.solve(covariance, y), np.linalg.slogdet(2 * np.pi * covariance)[1]
    assert result["log_evidence"] == pytest.approx(-(fit + size) / 2, abs=0.02)
    assert result["test_rmse"] < 0.3


@pytest.mark.slow
def test_numpyro_finds_the_posterior_that_a_grid_gives():
    pytest.importorskip("numpyro")
    example = load("numpyro")
    result = example["main"]()
    x, labels = example["noisy_bars"](16)
    spectrum, basis = np.linalg.eigh(np.float64(kernels.PatchSum(kernels.RBF(), 3)(x, x)))
    log_variance, log_noise = np.mgrid[-2:10:200j, -6:2:200j]
    spread = np.exp(log_variance)[..., None] * spectrum + np.exp(2 * log_noise)[..., None]
    energy = np.sum(((2.0 * labels - 1) @ basis) ** 2 / spread + np.log(spread), axis=2)
    density = np.exp(-(energy + (log_variance - 4) ** 2 / 4 + log_noise**2) / 2)
    for name, grid in (("median_variance", log_variance), ("median_noise", log_noise)):
        assert 0.2 < density[grid < np.log(result[name])].sum() / density.sum() < 0.8


@pytest.mark.slow
def test_gpjax(float64):
    pytest.importorskip("gpjax")
    result = load("gpjax")["main"]()
    assert result["last_loss"] < result["first_loss"] - 10
    assert abs(result["variance"] - 100) > 1
    assert result["test_rmse"] < 0.3


@pytest.mark.slow
def test_a_deep_stack():
    result = load("deep_stack")["main"]()
    assert result["test_accuracy"] > 0.95
    assert result["negative_elbo"] < 128 * np.log(2)
