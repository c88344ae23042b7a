"""What a command says to its user, apart from its results."""

import contextlib
import sys
from collections.abc import Iterator

from tqdm import tqdm

LESS_MEMORY = (
    "Lower config.batch_size or config.image_size. A GP also takes less with a larger "
    "config.stride or a smaller config.num_inducing."
)

_muted = False


class UserError(Exception):
    """An error that the user can fix. A command prints its message, without a traceback."""


def mute() -> None:
    """Print only errors from now on, since another process of the run prints the same."""
    global _muted
    _muted = True


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Print no notice inside this block."""
    global _muted
    before, _muted = _muted, True
    try:
        yield
    finally:
        _muted = before


def progress(description: str, total: int) -> tqdm:
    """A bar that counts images. It shows after two seconds, on a terminal, unless it is muted."""
    return tqdm(desc=description, total=total, unit="image", delay=2, disable=_muted or None)


def notice(message: str) -> None:
    """Print to standard error, above any progress bar."""
    if not _muted:
        with contextlib.suppress(OSError):  # A lost terminal or a full log must not cost a save.
            tqdm.write(message, file=sys.stderr)
