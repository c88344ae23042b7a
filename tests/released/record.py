"""What a release offers and computes, through its public names alone.

    python -m tests.released.record VERSION

writes tests/released/VERSION.json. Run it once, at the release, and never rewrite an older file.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp

from bda_jax import Batch
from launch import configs
from launch.workdir import migrations
from tests import tiny

MODULES = [
    "bda_jax",
    "bda_jax.algorithms",
    "bda_jax.augmentations",
    "bda_jax.gp",
    "bda_jax.kernels",
    "bda_jax.metrics",
    "bda_jax.nets",
    "bda_jax.warps",
    "launch.configs",
    "launch.predictor",
]
COMMANDS = "train", "evaluate", "predict", "sample", "compare", "reproduce"
PRESETS = "small", "mnist", "fashion", "cifar10", "cifar100"
_GP = {"num_inducing": (8,), "patch_size": (3,)}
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
    "tick": _GP | {"depth": 2, "hidden_maps": (2,)},
    "gmcem_tick": _GP,
}


def _parameters(function):
    """[name, kind, default] of each. A default is kept only if it is a plain value."""

    def default(value):
        if value is inspect.Parameter.empty:
            return "required"
        return repr(value) if isinstance(value, int | float | str | tuple | None) else "optional"

    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, default(p.default)] for p in found if p.name[0] != "_"]


def _is_ours(value):
    return getattr(value, "__module__", "").startswith(("bda_jax", "launch"))


def surface():
    """Each public name, with its parameters, or None if it is not called."""
    names = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            is_class = inspect.isclass(value) and not issubclass(value, Exception)
            names[path] = _parameters(value) if is_class or inspect.isfunction(value) else None
            for owner in filter(_is_ours, value.__mro__ if is_class else ()):
                for member in vars(owner):
                    if member == "__call__" or member[0] != "_":
                        found = getattr(value, member)
                        is_method = inspect.isfunction(found) and _is_ours(found)
                        names[f"{path}.{member}"] = _parameters(found) if is_method else None
    return names


def flags(command):
    module = importlib.import_module(f"launch.{command}")
    if hasattr(module, "__path__"):
        module = importlib.import_module(f"launch.{command}.__main__")
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        module.main(["--help"])
    return re.findall(r"^  (--\S+)$", text.getvalue(), re.MULTILINE)


def _as_released(name, overrides):
    return configs.named(name, **migrations.former_defaults(name, overrides, 1) | overrides)


def settings(name, **overrides):
    return json.loads(json.dumps(dataclasses.asdict(_as_released(name, overrides))))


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


if __name__ == "__main__":
    names = [f"{preset}_{method}" for preset in PRESETS for method in RUNS]
    record = {
        "surface": surface(),
        "flags": {command: flags(command) for command in COMMANDS},
        "configs": {name: settings(name) for name in names},
        "runs": {method: short_run(method) for method in RUNS},
    }
    parts = [
        f'"{title}": {{\n'
        + ",\n".join(f'"{name}": {json.dumps(value)}' for name, value in part.items())
        + "\n}"
        for title, part in record.items()
    ]
    with Path(__file__).with_name(f"{sys.argv[1]}.json").open("x") as file:
        file.write("{\n" + ",\n".join(parts) + "\n}\n")
