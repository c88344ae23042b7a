"""The patients of DICOM files, as groups. A group is a number, so that no name is ever saved."""

import collections
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from launch.data import decoding, dicom
from launch.data.arrays import Pictures, Source
from launch.runtime.console import notice

_DUMMY_WORD = re.compile(
    r"anon(ym(e|ous|i[sz]ed)?)?(patient|id)?|(de|un)?identified|de|deid|unknown|unk|none|null"
    r"|na|n|a|no|not|available|removed|redacted|hidden|empty|blank|dummy|default|test"
    r"|patient(id|name)?|id|(first|last)?name|first|last|john|jane|doe|x+|0+"
)


def _dummies(names: Sequence[str], births: Sequence[str]) -> set[str]:
    """Find the ids or names that anonymising has left in place of several patients' own.

    Such a one is the only one, or has several dates of birth, or says that it is nobody's.
    """
    dates = collections.defaultdict(set)
    for name, birth in zip(names, births, strict=True):
        dates[name].add(birth)
    given = dates.keys() - {""}
    if len(given) == 1:
        return {"", *given}

    def is_nobody(name: str) -> bool:
        # Patient 0 is somebody if there is a patient 1, and patient A if there is a patient B.
        is_counted = name.endswith(("0", "a", "A", "n", "N", "x", "X")) and (
            name[:-1] + chr(ord(name[-1]) + 1) in given
        )
        words = re.findall(r"[^\W\d_]+|\d+", name.lower())
        return not is_counted and all(map(_DUMMY_WORD.fullmatch, words))

    return {"", *(name for name in given if is_nobody(name) or len(dates[name] - {""}) > 1)}


def numbered(files: Sequence[Path]) -> list[str]:
    """Number each file's patient by first appearance, or give "" for a file that tells none.

    A patient is known by id, else by name, and else only by the study.
    """
    levels = "PatientID", "PatientName", "StudyInstanceUID"
    scans = [
        dicom.read_tags(file, *levels, "PatientBirthDate") if decoding.may_be_dicom(file) else {}
        for file in files
    ]
    births = [scan.get("PatientBirthDate", "") for scan in scans]
    dummies = {level: _dummies([x.get(level, "") for x in scans], births) for level in levels[:2]}
    numbers: dict[tuple[str, str], int] = {}
    groups = []
    for scan in scans:
        known = ((x, scan[x]) for x in levels if scan.get(x) and scan[x] not in dummies.get(x, ()))
        patient = next(known, None)
        groups.append(str(numbers.setdefault(patient, len(numbers))) if patient else "")
    return groups


def as_groups(source: Source, name: Callable[[Sequence[Path]], list[str]] = numbered) -> Source:
    """Return the source with patients as its groups, unless it has groups, or only one patient."""
    files: list[Path] = []
    for raw in source.splits.values():
        if raw.groups is not None or not (isinstance(raw.images, Pictures) and raw.images.files):
            return source
        files += raw.images.files
    patients = name(files)
    if len({*patients} - {""}) < 2:
        return source
    notice("Each patient's DICOM images are kept together. config.group_column=none parts them.")
    splits, start = {}, 0
    for split, raw in source.splits.items():
        splits[split] = raw._replace(groups=np.array(patients[start : start + len(raw.images)]))
        start += len(raw.images)
    return source._replace(splits=splits)
