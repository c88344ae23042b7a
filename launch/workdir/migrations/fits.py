"""Closed-form fits and references, as earlier releases saved them."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from bda_jax import heads
from bda_jax.gp import ExactGP, ExactPosterior, SparsePosterior
from bda_jax.gp.features import Features
from bda_jax.gp.link import ClassLink
from bda_jax.heads import anomalies, pool, probe, sparse, text, tokens
from bda_jax.kernels import ImageTokens, RarePatchKernel, TokenKernel
from bda_jax.kernels.pytree import PyTree
from launch.configs import Task
from launch.runtime.console import notice
from launch.workdir.record import Record
from launch.workdir.reference import Fitted, HeldOutImages, Reference

_PATCH_ROWS = 16
"""In format 3, each layer's pooled tokens were followed by this many rows of distinct patches, a
row of their places, and the rows of any embedding."""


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
        own = {
            field.name: saved.get(f"{prefix}-{field.name}")
            for field in dataclasses.fields(kind)
            if field.default is dataclasses.MISSING or f"{prefix}-{field.name}" in saved
        }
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
    return Fitted(upgraded(fit), float(saved["train_seconds"]), float(saved["wall_seconds"]))


def upgraded(fit: heads.Fit) -> heads.Fit:
    """Return a fit that any release saved or pickled in today's form. Today's stay as they are."""
    if isinstance(fit, anomalies.AnomalyFit) and "outliers" not in vars(fit):
        return fit.replace(outliers=np.zeros(0, int))
    if not isinstance(fit, tokens.TokenFit | tokens.SparseTokenFit):
        return fit
    # The twins that format 3 found in a fit are among the groups of its reference too.
    return _without(fit, "repeats").replace(posterior=_upgraded_posterior(fit.posterior))


def record_for(fit: heads.Fit, run: Record) -> Record:
    """Return the run with the settings under which a saved fit got its tokens.

    Format 3 chose the farthest patches. Its fits need those, but a refit need not.
    """
    parts = jax.tree.leaves(fit, is_leaf=lambda part: isinstance(part, RarePatchKernel))
    if all(part.is_continuous for part in parts if isinstance(part, RarePatchKernel)):
        return run
    config = run.choice.config
    if not hasattr(config, "patch_choice"):
        return run
    former = dataclasses.replace(config, patch_choice="farthest")
    return run._replace(choice=run.choice._replace(config=former))


def must_be_replaced(fit: heads.Fit, run: Record) -> bool:
    """Return whether the run would not make that fit today from the same data, and say so."""
    if is_former := record_for(fit, run) != run:
        notice("Fitting again: an earlier release made the last fit.")
    return is_former


def _without(tree: Any, name: str) -> Any:
    copy = tree.replace()
    vars(copy).pop(name, None)
    return copy


def _upgraded_posterior(posterior: Any) -> PyTree:
    if isinstance(posterior, text.WithPriorMean):
        return posterior.replace(residual=_upgraded_posterior(posterior.residual))
    if isinstance(posterior, pool.SelfTrained):
        landmarks = _named(posterior.landmarks, posterior.prior.kernel)
        labelled = _upgraded_posterior(posterior.labelled)
        return posterior.replace(labelled=labelled, landmarks=landmarks)
    if isinstance(posterior, SparsePosterior):
        features = posterior.features
        inducing = _named(features.inducing, features.kernel)
        kernel = _upgraded_kernel(features.kernel)
        return posterior.replace(features=features.replace(kernel=kernel, inducing=inducing))
    prior = posterior.prior.replace(kernel=_upgraded_kernel(posterior.prior.kernel))
    return posterior.replace(prior=prior, inputs=_named(posterior.inputs, prior.kernel))


def _upgraded_kernel(kernel: Any) -> Any:
    """Format 3 gave each of the 8 rarest patches its whole weight, exp(2 r) for a rarity r."""
    if isinstance(kernel, text.EmbeddingKernel):
        return kernel.replace(tokens=_upgraded_kernel(kernel.tokens))
    if isinstance(kernel, RarePatchKernel) and "is_continuous" not in vars(kernel):
        return kernel.replace(is_continuous=False, spread=kernel.spread / 2)
    return kernel


def _named(rows: Any, kernel: Any) -> Any:
    """Take apart the one array in which format 3 kept the tokens that `kernel` reads."""
    if isinstance(rows, ImageTokens) or isinstance(kernel, TokenKernel):
        return rows
    count, layers, _, width = rows.shape
    patches = places = embedding = None
    if isinstance(kernel, text.EmbeddingKernel):
        size = np.size(kernel.centre)
        extra = math.ceil(size / (layers * width))
        embedding = rows[:, :, -extra:].reshape(count, -1)[:, :size]
        rows, kernel = rows[:, :, :-extra], kernel.tokens
    if isinstance(kernel, RarePatchKernel):
        places = rows[:, :, -1, :_PATCH_ROWS].reshape(count, -1, 2)
        patches = rows[:, :, -1 - _PATCH_ROWS : -1].reshape(count, -1, 2, width)
        rows = rows[:, :, : -1 - _PATCH_ROWS]
    return ImageTokens(rows, patches, places, embedding)
