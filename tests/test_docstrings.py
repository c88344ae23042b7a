"""The `>>>` examples in the docstrings of public names."""

import doctest
import json

import pytest
from safetensors.numpy import save_file

from bda_jax import algorithms, augmentations, gp, heads, kernels, metrics, nets, optimizers, warps
from launch import estimator
from launch.configs import named
from tests.pretrained import cases

MODULES = algorithms, augmentations, gp, heads, kernels, metrics, nets, optimizers, warps, estimator
DOCSTRINGS = {
    f"{module.__name__}.{name}": docstring
    for module in MODULES
    for name in module.__all__
    if ">>>" in (docstring := getattr(module, name).__doc__ or "")
}


@pytest.fixture
def tiny_default_backbone(tmp_path, monkeypatch):
    """A folder with the default backbone's name is read in place of the download."""
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / named("pretrained_tick").backbone).mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(cases.RANDOM["dinov2"]))
    save_file(cases.random_arrays("dinov2"), folder / "model.safetensors")


@pytest.mark.parametrize("name", DOCSTRINGS)
def test_an_example_prints_what_it_shows(name, tiny_default_backbone):
    example = doctest.DocTestParser().get_doctest(DOCSTRINGS[name], {}, name, None, None)
    result = doctest.DocTestRunner(verbose=False).run(example)
    assert result.attempted and not result.failed
