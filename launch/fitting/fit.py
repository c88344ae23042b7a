"""A closed-form config's fit, and what has changed in a workdir's data since its last."""

import functools
import time
from typing import Any

import numpy as np

from bda_jax.heads import Fit
from launch.configs.one_pass import TrainingSet
from launch.data import grouping
from launch.data.examples import Dataset
from launch.features.encoders import Encoder, TokenEncoder
from launch.fitting import sums
from launch.runtime import devices, heap
from launch.runtime.console import UserError, notice
from launch.workdir.folder import Workdir
from launch.workdir.record import Record
from launch.workdir.reference import Fitted, SavedFit


def grouped(data: Dataset, encoder: Encoder) -> Dataset:
    """With the near copies that a backbone's tokens show, and the pixels did not."""
    if not (isinstance(encoder, TokenEncoder) and (pooled := encoder.backbone.pooled)):
        return data
    tokens = encoder.tokens(data.column("images"), pooled)
    train, val, test = grouping.with_tokens(data[:3], tokens)
    return data._replace(train=train, val=val, test=test)


def with_twins(data: Dataset, fit: Fit | None) -> Dataset:
    """With the repeats that a fit to these data found, so that every score counts them once."""
    if fit is None or (twins := fit.twins()) is None:
        return data
    others = len(twins) + np.arange(len(data.val) + len(data.test))
    train, val, test = grouping.joined(data[:3], np.append(twins, others))
    return data._replace(train=train, val=val, test=test)


def fit(
    record: Record,
    data: Dataset,
    encoder: Encoder,
    workdir: Workdir | None,
    starts: tuple[float, float],
) -> Fitted:
    """Every process must call it. `starts` are when the run began, and when its tokens did."""
    train, total = data.train, functools.partial(sums.total, record, workdir)
    inputs, pool = (part and encoder.inputs(part.images) for part in (train, data.pool))
    make_fit = devices.with_products_in(np.float32, record.choice.config.make_fit)
    training_set = TrainingSet(inputs, train.labels, train.groups, pool, total)
    try:
        with heap.unmapping_large_blocks():
            fitted = make_fit(record.task, training_set)
    except ValueError as error:
        raise UserError(f"The config's model does not fit this data: {error}.") from None
    return Fitted(fitted, time.perf_counter() - starts[1], time.perf_counter() - starts[0])


def require_overlap(last: SavedFit, data: Dataset, workdir: Workdir) -> None:
    """Unrelated data are more likely a slip than a wish to lose the model."""
    digests = data.column("digests")
    is_same = last.description.fingerprint == data.description.fingerprint
    if not (is_same or (last.reference and np.isin(digests, last.reference.digests).any())):
        raise UserError(
            f"{workdir.path} holds another run: these data share no image with its last fit. "
            "Choose a new workdir."
        )


def is_current(last: SavedFit, data: Dataset) -> bool:
    """Whether a new fit would be the same. If not, it says what has changed."""
    before, now, seen = last.description, data.description, last.reference
    assert seen is not None
    data = with_twins(data, last.fitted.fit if before == now else None)
    digests, labels, groups = (data.column(name) for name in ("digests", "labels", "groups"))
    if before == now and seen.groups is not None and np.array_equal(seen.groups, groups):
        return True
    changes: dict[str, Any] = {
        "images are new": np.sum(~np.isin(digests, seen.digests)),
        "images are gone": np.sum(~np.isin(seen.digests, digests)),
    }
    if seen.labels is not None:
        had = set(
            zip(seen.digests.tolist(), np.array(before.class_names)[seen.labels], strict=True)
        )
        has = zip(digests.tolist(), np.array(now.class_names)[labels], strict=True)
        changes["labels have changed"] = (
            sum(pair not in had for pair in has) - changes["images are new"]
        )
    told = [f"{count:,} {change}" for change, count in changes.items() if count]
    told += [
        f"the class {name!r} is new" for name in now.class_names if name not in before.class_names
    ]
    told += [
        f"the class {name!r} is gone" for name in before.class_names if name not in now.class_names
    ]
    if before.unlabelled_fingerprint != now.unlabelled_fingerprint:
        told.append(
            f"the pool had {before.num_unlabelled:,} images, and has {now.num_unlabelled:,}"
        )
    told += ["an earlier release made the last fit"] * (seen.groups is None)
    notice(f"Fitting again: {'; '.join(told) or 'the groups or the order have changed'}.")
    return False
