"""A run of the first release keeps its settings and its figures. Never rewrite 0.1.0.json."""

import dataclasses
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bda_jax import Batch
from launch import configs
from launch.configs import choice
from launch.workdir import record
from launch.workdir.migrations import settings as former_settings
from tests import tiny
from tests.marks import slow

RELEASE = json.loads(Path(__file__).with_name("0.1.0.json").read_text())
_GP = {"num_inducing": (8,), "patch_size": (3,)}
_QUICK = "plain", "gmcem_warp", "convgp"
RUNS = {
    "plain": {},
    "pmda": {},
    "standard": {},
    "trivial": {},
    "gmcem": {},
    "gmcem_warp": {"mixed_share": 0.0},
    "acgan": {},
    "cnn": {"width": 2},
    "convgp": _GP,
    "tick": _GP | {"depth": 2, "hidden_maps": (2,), "stride": (2, 1)},
    "gmcem_tick": _GP,
}


def _as_released(name, overrides):
    """The config of a workdir that the first release wrote."""
    kind, saved = type(configs.named(name)), record.with_tuples(RELEASE["configs"][name])
    return kind(**former_settings.upgraded(kind, saved, 1, 1, "cpu") | overrides)


def short_run(method):
    """The figures of three steps, and then two images' log probabilities."""
    # In float32, Adam turns the rounding in a GP's vanishing gradients into whole steps.
    with jax.enable_x64("num_inducing" in RUNS[method]):
        return _short_run(method)


def _short_run(method):
    task = configs.Task(
        image_shape=(8, 8, 1),
        class_counts=(4, 4, 4),
        schedule_steps=20,
        dtype=jnp.float32,
        axis_name=None,
    )
    algorithm = _as_released(f"small_{method}", RUNS[method]).make_algorithm(task)
    images, labels = tiny.stripes(12)
    key, batch = jax.random.key(0), Batch.of(images[..., None] / 127.5 - 1, labels)
    state, step, figures = algorithm.init(key, batch), jax.jit(algorithm.step), {}
    for _ in range(3):
        state, metrics = step(key, state, batch)
        for name, value in metrics.items():
            figures.setdefault(name, []).append(float(value))
    log_probs = jax.jit(algorithm.predict)(key, state, batch.images[:2])
    return figures | {"log_probs": log_probs.ravel().tolist()}


def test_a_released_run_of_a_named_config_gets_its_settings_back():
    for name, before in RELEASE["configs"].items():
        now = json.loads(json.dumps(dataclasses.asdict(_as_released(name, {}))))
        assert {field: now[field] for field in before} == before, name


def test_a_command_of_the_last_release_finds_its_default_workdir():
    """digests.json has a name, overrides and the hash of their settings in that release."""
    released = json.loads(Path(__file__).with_name("digests.json").read_text())
    for name, overrides, digest in released:
        assert record.digest(choice.choose(name, **overrides)) == digest, (name, overrides)


@pytest.mark.parametrize(
    "method", [name if name in _QUICK else slow(name) for name in RELEASE["runs"]]
)
def test_the_same_seed_gives_the_same_run(method):
    now = short_run(method)
    tolerance = 1e-6 if method in ("convgp", "tick") else 2e-3  # Those two are all in float64.
    for name, before in RELEASE["runs"][method].items():
        np.testing.assert_allclose(now[name], before, rtol=tolerance, atol=tolerance, err_msg=name)
