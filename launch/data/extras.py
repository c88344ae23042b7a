"""What a plain install leaves out."""

import shlex
import sys
from importlib import metadata
from pathlib import Path


def how_to_install(extra: str = "formats", action: str = "Reading") -> str:
    """The project is in no index, so pip is given its name only if this Python has it already."""
    installed = metadata.distributions(name="bda-jax")
    if any(extra in each.metadata.get_all("Provides-Extra", []) for each in installed):
        target = [f"bda-jax[{extra}]"]
    else:
        target = ["-e", f"{Path(__file__).parents[2]}[{extra}]"]
    command = shlex.join([sys.executable, "-m", "pip", "install", *target])
    return f'{action} it needs the "{extra}" extra, which `{command}` installs.'
