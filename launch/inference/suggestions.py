"""Which images to label next."""

from typing import Any

import numpy as np
from jaxtyping import Int

from bda_jax import metrics
from launch.data.examples import Pixels, digests_of
from launch.inference import uncertainty
from launch.inference.scoring import Scorer
from launch.runtime.console import UserError, notice
from launch.workdir.reference import Reference


def require_count(count: int) -> None:
    if not isinstance(count, int | np.integer) or count < 1:
        raise UserError(f"The count must be a whole number from 1, given {count!r}.")


def suggest(
    scorer: Scorer, reference: Reference, images: Pixels, count: int
) -> Int[np.ndarray, " M"]:
    """Rows of `images`, best first, without the run's own, repeats and unfamiliar ones."""
    require_count(count)
    hashes, rows = np.unique(digests_of(images), return_index=True)
    rows = np.sort(rows[~np.isin(hashes, reference.digests)])
    if len(rows) == 0:
        raise UserError(f"All {len(images):,} images are the run's own, which have labels.")
    judged = scorer.judge(images[rows], reference, with_features=True)
    is_novel = uncertainty.is_novel(judged, reference)
    usable = np.arange(len(rows)) if is_novel is None else np.flatnonzero(~is_novel)
    notice(
        f"Of {len(images):,} images, {len(images) - len(rows):,} are the run's own or repeats, "
        f"and {len(rows) - len(usable):,} are flagged as unfamiliar. Those are left out."
    )
    if len(usable) < count:
        notice(f"Warning: that leaves {len(usable):,} images, fewer than the {count:,} asked for.")
    if len(usable) == 0:
        return usable
    assert judged.features is not None
    labelled: Any = reference.feature_gp and reference.feature_gp.posterior.inputs
    batch = metrics.select_batch(
        judged.log_probs[usable],
        judged.features[usable],
        min(count, len(usable)),
        labelled=labelled,
    )
    return rows[usable[batch]]
