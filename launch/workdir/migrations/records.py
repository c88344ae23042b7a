"""What config.json and model.npz said of a run's data, in earlier formats."""

import os
from pathlib import Path
from typing import Any

from launch.data.examples import Description


def first_version(saved: dict[str, Any]) -> int:
    """Return the format in which a run began. The first workdirs had only their present one."""
    return int(saved.get("first_format_version", saved["format_version"]))


def described(fields: dict[str, Any], version: int, first_version: int) -> Description:
    """Build a description from the fields that a workdir of that format has."""
    fields = dict(fields)
    if version <= 2:
        fields["decoder"] = first_version
    elif "former_reading" in fields:
        fields["decoder"] = fields["former_reading"] or 3
    return Description(**{name: fields[name] for name in Description._fields if name in fields})


def relative_sources(saved: dict[str, Any], workdir: Path) -> dict[str, str]:
    """Return the run's sources by their paths from its workdir, as far as those are known.

    Format 3 had none. But a labelling workdir trains on its own labels.csv, so the absolute path
    of that says where the workdir was.
    """
    if "relative_sources" in saved:
        return saved["relative_sources"]
    labels = Path(saved["config"].get("data", ""))
    if labels.name != "labels.csv" or not (workdir / "labelling" / "state.json").exists():
        return {}
    relative = {"data": labels.name}
    if os.path.isabs(images := saved["config"].get("unlabelled", "")):  # noqa: PTH117
        relative["unlabelled"] = os.path.relpath(images, labels.parent)
    return relative
