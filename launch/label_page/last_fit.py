"""What the last full fit said of when to stop, which a restarted page shows until its next."""

import json
from pathlib import Path
from typing import Any

from launch.label_page.snapshot import Snapshot
from launch.runtime.storage import write_json
from launch.workdir.folder import Workdir


def file_of(workdir: Workdir) -> Path:
    return workdir.labelling_file.with_name("last_fit.json")


def write(workdir: Workdir, now: Snapshot) -> None:
    if now.outlook:
        write_json(file_of(workdir), now.outlook.figures())
    else:
        file_of(workdir).unlink(missing_ok=True)


def read(workdir: Workdir) -> dict[str, Any] | None:
    try:
        return json.loads(file_of(workdir).read_bytes())
    except (OSError, ValueError):
        return None
