"""What workdirs of earlier formats need, so that the rest of the code is free to change."""

import collections
import dataclasses
import sys
import types
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from bda_jax import heads, warps
from bda_jax.gp import ExactGP, ExactPosterior, SparsePosterior
from bda_jax.gp.features import Features
from bda_jax.gp.link import ClassLink
from bda_jax.heads import pool, probe, sparse, tokens
from bda_jax.kernels import TokenKernel
from bda_jax.kernels.pytree import PyTree
from launch.configs import Config, NetworkConfig, OnePassConfig, RunConfig, Task, choice, presets
from launch.data import array_files, entries, folders, sources, splits
from launch.data.arrays import Source
from launch.data.examples import Description
from launch.data.files import Tree
from launch.workdir import checkpoints
from launch.workdir.reference import Fitted, HeldOutImages, Reference

_FORMER_FIELDS = {
    "token_precision": "float32",
    "pixel_statistics": "imagenet",
    "rare_patches": False,
    "tile_size": 0,
}
"""What runs did before a field was added in format 3, where that is not its default."""
_FIRST_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".bmp", ".tif", ".tiff", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".pnm"),
)


def former_defaults(name: str, overrides: dict[str, Any], version: int) -> dict[str, Any]:
    """The settings that make the named config what it was when workdirs had that format."""
    if version < 3 and name in ("pretrained_tick", "pretrained_linear"):
        return {"max_image_size": 256}
    if version >= 3 or name not in presets.NAMES:
        return {}
    config, defaults = presets.named(name, **overrides), dict[str, Any]()
    preset, _, method = name.removesuffix(presets.PAPER).partition("_")
    if isinstance(config, NetworkConfig) and method != "cnn":
        defaults["classifier"] = "small" if preset == "small" else "resnet18"
    if getattr(config, "generator", None) == "warp":
        defaults |= {"learn_turns": False, "held_out_fraction": 0.0, "authenticity_weight": 0.4}
    if name == "mnist_tick_grid" and overrides.get("depth", 1) != 1:
        defaults |= {"contrast": False, "patch_size": 0, "lengthscale": 0.8, "map_patch_size": 3}
        defaults |= {"num_inducing": 1280, "hidden_inducing": 48, "hidden_maps": 24}
    if version == 1 and preset.startswith("cifar") and method in ("gmcem", "gmcem_tick", "acgan"):
        defaults["generator"] = "paper"
    return defaults


def _field_names(kind: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(kind)}


def saved_settings(kind: type[RunConfig], saved: dict[str, Any], version: int) -> dict[str, Any]:
    """Before format 3, a closed-form config had the fields of gradient steps, and ignored them."""
    if version >= 3:
        return saved
    ignored = _field_names(Config) - _field_names(kind) if issubclass(kind, OnePassConfig) else ()
    former = {name: value for name, value in _FORMER_FIELDS.items() if name in _field_names(kind)}
    return former | {name: value for name, value in saved.items() if name not in ignored}


def as_begun(
    name: str, overrides: dict[str, Any], saved: dict[str, Any], version: int
) -> dict[str, Any]:
    """`overrides`, with what else lets the command that began a run go on with it."""
    if version >= 3:
        return overrides
    kind = type(choice.choose(name).config)
    if not name.endswith(".py"):
        former = saved_settings(kind, {}, version) | former_defaults(name, overrides, version)
        return former | overrides
    # A user's file may build on any named config, so only the workdir knows its former settings.
    defaults = {f.name: f.default for f in dataclasses.fields(kind)}
    saved = saved_settings(kind, saved, version)
    return defaults | {k: v for k, v in saved.items() if k in defaults} | overrides


def described(fields: dict[str, Any], version: int, first_version: int) -> Description:
    if version < 3:
        fields |= {"former_reading": first_version, "is_split_by_group": False}
    return Description(**fields)


def source(config: RunConfig, last: Description | None) -> Source:
    """The config's data, as a run that keeps its former split read them.

    Format 1 took a folder's labels from class folders alone, masks and all.
    """
    if last is None or last.is_split_by_group:
        return sources.read(config.data, splits.columns_of(config), config.needs_classes)
    path = sources.locate(config.data)
    if not (last.former_reading == 1 and path and path.is_dir() and not array_files.find_idx(path)):
        return sources.read(config.data, as_released=True)
    tree = Tree(path, as_released=True)
    images = [file for file in tree.images if file.name.lower().endswith(_FIRST_SUFFIXES)]
    return entries.as_source(folders.read(tree, images, keep_masks=True), path, None)


def reference(saved: Any) -> Reference:
    """Format 2 kept the held-out images' -log p alone, and the feature GP's training set."""
    if isinstance(saved, Reference):
        return saved
    nll, gp = saved["held_out_nll"], None
    if saved.get("features") is not None:
        gp = heads.feature_gp(saved["features"], saved["labels"], variance_floor=0.1)
    held_out = HeldOutImages(nll, np.zeros(len(nll), bool), None, None, np.arange(len(nll)))
    known = saved.get("novelty_threshold"), saved["logit_scale"], held_out, saved["digests"]
    return Reference(*known, feature_gp=gp)


def fitted(arrays: Mapping[str, Any], config: Any, task: Task) -> Fitted:
    """Format 2 saved a closed-form fit as the `params` of a training state, by their paths."""
    saved = {name.removeprefix("classifier-params-"): value for name, value in arrays.items()}

    def built(kind: Any, prefix: str, **others: Any) -> Any:
        own = {name: saved.get(f"{prefix}-{name}") for name in _field_names(kind)}
        vars(tree := object.__new__(kind)).update(own | others)
        return tree

    def listed(prefix: str) -> list[np.ndarray]:
        count = sum(name.startswith(f"{prefix}-") for name in saved)
        return [saved[f"{prefix}-{at}"] for at in range(count)]

    link, num_classes = (
        built(ClassLink, "link", factors=1.0, offsets=0.0, floor=0.0),
        task.num_classes,
    )
    rows = np.arange(task.num_train)
    fit: heads.Fit
    if "penalty" in saved:
        linear, none = probe.Linear(saved["weights"], saved["bias"]), np.zeros(num_classes, "f4")
        held_out = heads.HeldOut(rows, saved["held_out"], None)
        fit = probe.ProbeFit(linear, ClassLink(0.0, 1.0, none), held_out, None, saved["penalty"])
    elif "posterior-alpha" in saved:
        kernel = built(TokenKernel, "posterior-prior-kernel")
        prior = built(ExactGP, "posterior-prior", kernel=kernel, num_classes=num_classes)
        posterior = exact = built(ExactPosterior, "posterior", prior=prior)
        if "self_trained-alpha" in saved:
            landmarks = saved["self_trained-inputs"][task.num_train :]
            posterior = pool.SelfTrained(exact, landmarks, saved["self_trained-alpha"])
        mean, variance = listed("held_out")
        held_out = heads.HeldOut(rows, np.asarray(link(mean, variance)), variance[:, 0])
        complexity = num_classes * np.log(exact.factor.diagonal() * (2 * np.pi) ** 0.5).sum()
        evidence = -np.sum(exact.targets * exact.alpha) / 2 - complexity
        fit = tokens.TokenFit(posterior, link, held_out, evidence)
    else:
        at = "posterior-features"
        kind: type[sparse.SparseFit] = tokens.SparseTokenFit
        if f"{at}-kernel-centre" in saved:
            kernel = built(TokenKernel, f"{at}-kernel")
            features = built(
                Features, at, layers=[], kernel=kernel, inverses=listed(f"{at}-inverses")
            )
        else:
            images, labels = np.zeros((16, *task.image_shape), "f4"), np.zeros(16, "i4")
            shapes = jax.eval_shape(
                lambda *x: config.make_model(task, *x)._features(), images, labels
            )
            features, kind = (
                jax.tree.map_with_path(
                    lambda path, _: saved[
                        f"{at}-{jax.tree_util.keystr(path, simple=True, separator='-')}"
                    ],
                    shapes,
                ),
                sparse.SparseFit,
            )
        parts = {"features": features, "factor": listed("posterior-factor")}
        posterior = built(SparsePosterior, "posterior", **parts, num_classes=num_classes)
        search = sparse.RidgeSearch(
            *(saved[f"search-{name}"] for name in sparse.RidgeSearch._fields)
        )
        held_out = heads.HeldOut(rows[:0], np.zeros((0, num_classes), "f4"), np.zeros(0, "f4"))
        fit = kind(posterior, link, held_out, posterior.log_evidence, search)
    return Fitted(fit, float(saved["train_seconds"]), float(saved["wall_seconds"]))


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
    config = type(config)(**saved_settings(type(config), vars(config), version))
    data = described(record.data._asdict(), 2, version)
    record = record._replace(choice=record.choice._replace(config=config), data=data)
    if isinstance(config, OnePassConfig):
        times = {"train_seconds": learned.train_seconds, "wall_seconds": learned.wall_seconds}
        learned = fitted(checkpoints.named_leaves(learned.state) | times, config, record.task)
    names = "novelty_threshold", "logit_scale", "held_out_nll", "digests", "features", "labels"
    return record, learned, saved and reference(dict(zip(names, saved, strict=False)))
