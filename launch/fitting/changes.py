"""What has changed in a workdir's data since its last fit."""

import numpy as np

from launch.data.examples import Dataset
from launch.runtime.console import UserError, notice
from launch.workdir.folder import Workdir
from launch.workdir.migrations import fits
from launch.workdir.record import Record
from launch.workdir.reference import SavedFit


def require_overlap(last: SavedFit, data: Dataset, workdir: Workdir) -> None:
    """Refuse data without most of the last fit's images.

    Those are more likely a slip than a wish to lose the model.
    """
    if last.description.fingerprint == data.description.fingerprint:
        return
    # A blank image, however often it occurs, is no sign of the same project.
    before = np.unique(last.reference.digests)
    gone = np.sum(~np.isin(before, data.source_digests))
    if len(before) == 0 or 2 * gone > len(before):
        raise UserError(
            f"{workdir.path} holds another run: {gone:,} of the {len(before):,} images of its last "
            "fit are not in these data. Choose a new workdir. To replace the model, remove the "
            "workdir, or give launch.train --overwrite."
        )


def _changes(last: SavedFit, data: Dataset) -> list[str]:
    before, now, seen = last.description, data.description, last.reference
    digests = data.column("digests")
    new = np.count_nonzero(~np.isin(digests, seen.digests))
    gone = np.count_nonzero(~np.isin(seen.digests, digests))
    counts = {"images are new": new, "images are gone": gone}
    if seen.labels is not None:
        former_names = np.array(before.class_names)[seen.labels]
        names = np.array(now.class_names)[data.column("labels")]
        known = set(zip(seen.digests.tolist(), former_names, strict=True))
        unknown = sum(pair not in known for pair in zip(digests.tolist(), names, strict=True))
        counts["labels have changed"] = unknown - new
    changes = [f"{count:,} {change}" for change, count in counts.items() if count]
    changes += [f"the class {x!r} is new" for x in now.class_names if x not in before.class_names]
    changes += [f"the class {x!r} is gone" for x in before.class_names if x not in now.class_names]
    if before.unlabelled_fingerprint != now.unlabelled_fingerprint:
        changes.append(
            f"the pool had {before.num_unlabelled:,} images, and has {now.num_unlabelled:,}"
        )
    return changes


def is_current(last: SavedFit, record: Record, data: Dataset) -> bool:
    """Return whether a new fit would be the same. If not, say what has changed."""
    if fits.must_be_replaced(last.fitted.fit, record):
        return False
    groups = last.reference.groups
    is_same = last.description.is_of_same_data(data.description)
    if is_same and groups is not None and np.array_equal(groups, data.column("groups")):
        return True
    changes = "; ".join(_changes(last, data))
    notice(f"Fitting again: {changes or 'the targets, the groups or the order have changed'}.")
    return False
