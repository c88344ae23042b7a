"""What every report has, and how it is written."""

import dataclasses
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from launch.configs import RunConfig
from launch.data.examples import Dataset
from launch.report import pictures
from launch.runtime.console import notice
from launch.runtime.storage import replacing
from launch.workdir.folder import Workdir

_MOST_GROUPS, _MOST_OF_A_GROUP = 6, 10


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("launch.report", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
)
_TEMPLATES.filters |= {"thumbnail": pictures.thumbnail, "enlarged": pictures.enlarged}


def _settings(config: RunConfig) -> dict[str, Any]:
    """A report gets passed on, so a path is given by its last part alone."""
    return {
        name: Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value
        for name, value in dataclasses.asdict(config).items()
    }


def _groups(data: Dataset) -> dict[str, Any]:
    """The largest groups, so that a person can judge whether each is one object."""
    numbers = data.column("groups")
    groups, sizes = np.unique(numbers, return_counts=True)
    largest = []
    for at in np.argsort(-sizes, kind="stable")[: min(_MOST_GROUPS, np.sum(sizes > 1))]:
        members = [
            {"id": part.ids[row], "image": part.images[row]}
            for part in data.parts
            for row in np.flatnonzero(part.groups == groups[at])
        ]
        shown = np.unique(np.linspace(0, len(members) - 1, _MOST_OF_A_GROUP).astype(int))
        largest.append({"size": len(members), "members": [members[row] for row in shown]})
    return {"num_images": len(numbers), "count": len(groups), "largest": largest}


def render(
    template: str, contents: dict[str, Any], config: RunConfig, data: Dataset, workdir: Workdir
) -> None:
    """Write report.html. The template also gets `name`, `settings`, `data` and `groups`."""
    shared = {
        "name": workdir.path.resolve().name,
        "settings": _settings(config),
        "data": data,
        "groups": _groups(data),
    }
    html = _TEMPLATES.get_template(template).render(shared | contents)
    with replacing(workdir.report_file) as file:
        # A file's name need not be valid Unicode.
        file.write(html.encode(errors="backslashreplace"))
    notice(f"The report is {workdir.report_file}")
