"""A command's --output, which never takes the place of an input or of a person's work."""

import contextlib
import copy
import glob
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Self

from absl import flags

from launch.runtime import provenance
from launch.runtime.console import UserError
from launch.runtime.storage import local_path, remove_partials, replacing
from launch.workdir.folder import Workdir


def require_outside_data(path: Path, flag: str, workdir: Workdir, *sources: str) -> None:
    """Refuse to write pictures into a folder of data, where they would be read as its images."""
    for source in filter(None, [*sources, *workdir.sources()]):
        folder = Path(source).expanduser()
        if folder.is_dir() and path.resolve().is_relative_to(folder.resolve()):
            raise UserError(
                f"{flag} lies inside {source}, where its pictures would be taken for data. "
                "Choose a place outside that folder."
            )


class Output:
    """Defines --output and --overwrite. `suffixes` are those that the file may have, if not any."""

    def __init__(self, values: flags.FlagValues, help: str, *suffixes: str) -> None:
        self._text = flags.DEFINE_string("output", None, help, values, required=True)
        self._overwrite = flags.DEFINE_bool(
            "overwrite",
            False,
            "Replace the output file even if it was edited, or if another program wrote it.",
            values,
        )
        self._suffixes, self._ending = suffixes, ""

    @property
    def path(self) -> Path:
        return local_path(self._text.value + self._ending, "--output")

    def beside(self, ending: str) -> Self:
        """A second file, whose name is the first's and then `ending`."""
        other = copy.copy(self)
        other._ending = ending
        return other

    def require_free(self, workdir: Workdir | None, *sources: str | None) -> None:
        """Call it before the work. The workdir's own sources count as inputs too."""
        path = self.path
        if path.is_dir() or (self._suffixes and path.suffix.lower() not in self._suffixes):
            ending = f" that ends in {' or '.join(self._suffixes)}" * bool(self._suffixes)
            raise UserError(f"--output must be a file{ending}, given {str(path)!r}.")
        if workdir and workdir.owns(path):
            raise UserError(f"--output would overwrite the run's {path.name}. Choose another file.")
        if not (path.exists() and path.stat().st_size):
            return
        is_ours = provenance.is_output(path)
        for source in filter(None, [*sources, *(workdir.sources() if workdir else ())]):
            data = Path(source).expanduser()
            is_inside = is_ours is None and path.resolve().is_relative_to(data.resolve())
            if data.exists() and (path.samefile(data) or is_inside):
                raise UserError(
                    f"--output would overwrite the data in {source}. Choose another file."
                )
        if not (is_ours or self._overwrite.value):
            raise UserError(
                f"{path} is not an earlier output as it was written, and may hold someone's work. "
                "Choose another file, or add --overwrite."
            )

    @contextlib.contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        remove_partials(self.path.with_name(glob.escape(self.path.name)))
        with replacing(self.path) as file:
            yield file
            # Before it has its name, or a kill could leave an output that seems someone else's.
            file.flush()
            provenance.remember_output(Path(file.name), self.path)
