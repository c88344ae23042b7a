"""A run's own data: discovered in their source once, and from then on read by its examples.csv."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from launch.configs import RunConfig
from launch.data import further, grouping, in_memory, listing, manifest, sources, splits
from launch.data.arrays import SPLITS, ImageForm, Source
from launch.data.examples import Dataset, Description
from launch.data.splits import Reading
from launch.data.synthetic import with_synthetic
from launch.runtime import console
from launch.runtime.console import UserError, notice
from launch.workdir.migrations import discoveries

_DAMAGED = "The workdir's examples.csv is not as the run wrote it. Delete it, and it is made again."


class Begun(NamedTuple):
    """What a workdir knows of its data. `manifest` is the text of examples.csv, if it has one."""

    data: Description
    first_format_version: int
    manifest: str | None


class Given(NamedTuple):
    """What a program has at hand, in place of `config.data`, `config.unlabelled` and their form."""

    source: Source | None = None
    pool: Any = None
    form: ImageForm | None = None


NOTHING = Given()


@dataclasses.dataclass(frozen=True)
class OwnData:
    """The ways to read a config's data."""

    config: RunConfig
    reading: Reading
    begun: Begun | None = None
    given: Given = NOTHING

    def moved_to(self, source: str) -> Self:
        config = self.config
        pool = source if config.unlabelled == config.data else config.unlabelled
        moved = dataclasses.replace(config, data=sources.canonical(source), unlabelled=pool)
        return dataclasses.replace(self, config=moved)

    def _listing(self) -> str:
        names = self.config.data, self.config.unlabelled, self.config.synthetic_source
        return "" if self.given.source else listing.digest(names)

    def _listed(self, data: Dataset) -> Dataset:
        return data._replace(description=data.description._replace(listing=self._listing()))

    def discover(self, form: ImageForm | None) -> Dataset:
        """Guess the source's layout, and split it. Without a `form`, the images choose theirs."""
        config = self.config
        source = self.given.source or self.reading.read(config.data, splits.columns_of(config))
        data = self.reading.divide(config, source, form, grouping.of_source)
        data = further.with_pool(data, config, self.given.pool, source.pool)
        return self._listed(with_synthetic(data, config))

    def _rediscover(self, begun: Begun) -> Dataset | None:
        """Find the data that the run had, if a release's way of guessing still gives them."""
        with console.muted():
            return discoveries.matching(
                self.config,
                self.reading,
                begun.data,
                begun.first_format_version,
                self.given.source,
                self.given.pool,
            )

    def _load(self, described: Description, text: str, with_pool: bool) -> Dataset:
        try:
            rows = manifest.parse(text)
        except ValueError:
            raise UserError(_DAMAGED) from None
        config, form, names = self.config, described.form, described.class_names
        labelled = [row for row in rows if row.split in SPLITS]
        whole = manifest.load(labelled, config.data, form, names)
        parts = [whole.take(np.array([row.split == x for row in labelled], bool)) for x in SPLITS]
        if splits.fingerprint(parts) != described.fingerprint:
            raise UserError(_DAMAGED)
        train, val, test = parts
        data = Dataset(train, val, test, described, source_digests=whole.digests)
        unlabelled = [row for row in rows if row.split == manifest.POOL]
        if with_pool and unlabelled:
            pool = manifest.load(unlabelled, config.unlabelled or config.data, form, names)
            data = data._replace(pool=pool)
        synthetic = [row for row in rows if row.split == manifest.SYNTHETIC]
        if with_pool and synthetic:
            samples = manifest.load(synthetic, config.synthetic_source, form, names)
            data = data._replace(synthetic=samples)
        return data

    def resume(self) -> Dataset:
        """Read the data of a run that goes on.

        If their source has changed, it is discovered again, so that a mended label or a new image
        is refused and not passed over.
        """
        begun = self.begun
        assert begun is not None
        is_unchanged = not self.given.source and begun.data.listing in ("", self._listing())
        is_unchanged &= bool(begun.data.num_synthetic) == bool(self.config.synthetic_source)
        if begun.manifest and is_unchanged:
            return self._listed(self._load(begun.data, begun.manifest, with_pool=True))
        if found := self._rediscover(begun):
            return self._listed(with_synthetic(found, self.config))
        return self.discover(begun.data.form)

    def reload(self, with_pool: bool, on_rediscovery: Callable[[Dataset], Dataset]) -> Dataset:
        """Read the data of a run as it had them, or raise.

        Args:
            with_pool: Also read the unlabelled and the synthetic images, which only training needs.
            on_rediscovery: Completes and keeps the data of a workdir that has no examples.csv.
        """
        begun, source = self.begun, self.config.data
        assert begun is not None
        if source == in_memory.NAME and not self.given.source:
            raise UserError("It was fitted in memory: its estimator takes its images again.")
        if begun.manifest and not self.given.source:
            data = self._load(begun.data, begun.manifest, with_pool)
            with contextlib.suppress(UserError):  # A pool that is not needed may be gone.
                if begun.data.listing not in ("", self._listing()):
                    notice(
                        f"{source} is not quite as it was. The images and the labels are those "
                        "that the run read, as its examples.csv lists them."
                    )
            return data
        found = self._rediscover(begun)
        if found is None:
            raise UserError(f"{source} has changed since the run.")
        # A class's folder may have been renamed since.
        found = found._replace(
            description=found.description._replace(class_names=begun.data.class_names)
        )
        if with_pool and not found.has_pool_of(begun.data):
            raise UserError("The unlabelled images have changed since the run.")
        if with_pool:
            found = with_synthetic(found, self.config)
        return on_rediscovery(found)
