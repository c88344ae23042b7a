"""What a command says to its user, apart from its results."""

import sys

from tqdm import tqdm


class UserError(Exception):
    """A fault that the user can mend. A command prints its message, without a traceback."""


def notice(message: str) -> None:
    """Print to standard error, above any progress bar."""
    tqdm.write(message, file=sys.stderr)
