"""A process's memory, as Linux reports it. It needs the standard library alone."""

import re
from pathlib import Path


def status_bytes(field: str, pid: int | str = "self") -> int:
    """Return a size in /proc/PID/status, or 0 once the process has ended.

    `VmHWM` is its peak memory. `getrusage` would give at least the peak of the process's parent.
    """
    found = re.search(rf"{field}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return 1024 * int(found[1]) if found else 0
