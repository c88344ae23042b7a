"""Estimators that earlier releases pickled."""

import collections
import sys
import types
from typing import Any

from bda_jax import warps
from bda_jax.heads import sparse
from bda_jax.kernels.pytree import PyTree
from launch.configs import OnePassConfig
from launch.workdir import checkpoints
from launch.workdir.migrations.fits import fitted, reference
from launch.workdir.migrations.readings import described
from launch.workdir.migrations.settings import upgraded
from launch.workdir.reference import Reference


def allow_former_pickles() -> None:
    """An `ImageClassifier` that was pickled with format 2 names classes that are gone."""

    class PosteriorMean(PyTree):
        kernel: Any
        inputs: Any
        alpha: Any

    fields = {
        "Solved": "posterior link held_out self_trained",
        "Fitted": "posterior link search",
        "Probe": "weights bias penalty held_out inputs",
    }
    former: Any = {name: collections.namedtuple(name, names) for name, names in fields.items()}
    former |= {"PosteriorMean": PosteriorMean, "RidgeSearch": sparse.RidgeSearch}
    for name in "gp.tokens", "gp.single_pass", "gp.self_training", "nets.probe", "generators.warps":
        module = sys.modules.setdefault(f"bda_jax.{name}", types.ModuleType(f"bda_jax.{name}"))
        vars(module).update(former, Warps=warps.Warps)


def unpickled(state: dict[str, Any]) -> tuple[Any, Any, Reference | None]:
    """Take such an estimator's record, model and reference out of its `state`."""
    record, learned, saved = (state.pop(name) for name in ("_record", "_checkpoint", "_reference"))
    config, version = record.choice.config, record.first_format_version
    config = type(config)(**upgraded(type(config), vars(config), 2, version, record.platform))
    data = described(record.data._asdict(), 2, version)
    record = record._replace(choice=record.choice._replace(config=config), data=data)
    if isinstance(config, OnePassConfig):
        times = {"train_seconds": learned.train_seconds, "wall_seconds": learned.wall_seconds}
        learned = fitted(checkpoints.named_leaves(learned.state) | times, config, record.task)
    names = "novelty_threshold", "logit_scale", "held_out_nll", "digests", "features", "labels"
    return record, learned, saved and reference(dict(zip(names, saved, strict=False)))
