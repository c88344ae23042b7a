"""Estimators that earlier releases pickled, which name classes that are gone or have changed."""

import collections
import importlib
import sys
import types
from typing import Any, NamedTuple

from bda_jax import warps
from bda_jax.heads import sparse
from bda_jax.kernels.pytree import PyTree
from launch.configs import OnePassConfig
from launch.data.examples import Description
from launch.workdir import checkpoints
from launch.workdir.checkpoints import Snapshot
from launch.workdir.migrations import fits, records, settings
from launch.workdir.record import Record
from launch.workdir.reference import Fitted, Reference

_Checkpoint = collections.namedtuple(
    "_Checkpoint", "state train_seconds wall_seconds temperature", defaults=[None, None]
)


class Unpickled(NamedTuple):
    """What a model is built from. `learned` is the argument after its record."""

    record: Record
    learned: Snapshot | Fitted
    reference: Reference


def allow_former_pickles() -> None:
    """Put stand-ins where pickle will look for the classes that are gone."""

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
    vars(importlib.import_module("launch.workdir.checkpoints"))["Checkpoint"] = _Checkpoint


def _record(record: Record, version: int) -> Record:
    config, first_version = record.choice.config, record.first_format_version
    fields = settings.upgraded(type(config), vars(config), version, first_version, record.platform)
    # Format 3 had `former_reading` where the decoder is now, and a flag in place of the listing.
    saved = record.data._asdict() | {"former_reading": record.data.decoder, "listing": ""}
    data: Description = records.described(saved, version, first_version)
    return record._replace(choice=record.choice._replace(config=type(config)(**fields)), data=data)


def _of_steps(record: Record, checkpoint: Any, reference: Reference) -> Unpickled:
    leaves = checkpoints.named_leaves(checkpoints.without_optimizers(checkpoint.state))
    snapshot = Snapshot(leaves, checkpoint.train_seconds, checkpoint.wall_seconds)
    return Unpickled(record, snapshot, reference._replace(temperature=checkpoint.temperature))


def _of_format_2(state: dict[str, Any]) -> Unpickled:
    record, checkpoint = _record(state.pop("_record"), 2), state.pop("_checkpoint")
    names = "novelty_threshold", "logit_scale", "held_out_nll", "digests", "features", "labels"
    saved = state.pop("_reference")
    reference = fits.reference(dict(zip(names, saved, strict=False))) if saved else Reference()
    if not isinstance(record.choice.config, OnePassConfig):
        return _of_steps(record, checkpoint, reference)
    times = {"train_seconds": checkpoint.train_seconds, "wall_seconds": checkpoint.wall_seconds}
    arrays = checkpoints.named_leaves(checkpoint.state) | times
    return Unpickled(record, fits.fitted(arrays, record.choice.config, record.task), reference)


def _of_format_3(predictor: dict[str, Any]) -> Unpickled:
    record, learned = _record(predictor["record"], 3), predictor["learned"]
    reference = predictor["saved_reference"] or Reference()
    if isinstance(learned, Fitted):
        fit = fits.upgraded(learned.fit)
        return Unpickled(fits.record_for(fit, record), learned._replace(fit=fit), reference)
    return _of_steps(record, learned, reference)


def unpickled(state: dict[str, Any]) -> Unpickled | None:
    """Take the model out of an earlier release's estimator; None if the `state` is today's."""
    if "_record" in state:
        return _of_format_2(state)
    if "learned" in getattr(state.get("_predictor"), "__dict__", ()):
        return _of_format_3(vars(state.pop("_predictor")))
    return None
