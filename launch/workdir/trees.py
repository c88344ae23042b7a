"""A tree of our own types as one .npz file, with its structure. Reading it runs no code.

The file gives each of our classes by a tag, which is its name, so a class is free to move between
modules. Renaming one, or its fields, needs a migration. The zip format has its own checksums.
"""

import dataclasses
import importlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bda_jax.gp.collapsed import Statistics
from bda_jax.heads import HeldOut
from bda_jax.heads.probe import Linear
from bda_jax.heads.sparse import RidgeSearch
from bda_jax.kernels import PatchGeometry
from bda_jax.kernels.pytree import PyTree
from launch.data.examples import Description
from launch.runtime.console import UserError
from launch.runtime.storage import remove_partials, replacing
from launch.workdir.migrations import classes
from launch.workdir.reference import Fitted, HeldOutImages, Progress, Reference, Residuals, SavedFit

STRUCTURE = "structure"
_NAMED = (
    *(Description, Fitted, HeldOutImages, Progress, Reference, Residuals, SavedFit),
    *(HeldOut, PatchGeometry, RidgeSearch, Statistics),
)
"""These have their names as tags, as every `PyTree` of ours has."""


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] in ("bda_jax", "launch")


def _subclasses(kind: type) -> Iterator[type]:
    subclass: type
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def tags() -> dict[type, str]:
    trees = [kind for kind in _subclasses(PyTree) if _is_ours(kind.__module__)]
    # A kernel is called Linear too.
    return {kind: kind.__name__ for kind in [*_NAMED, *trees]} | {Linear: "LinearMap"}


def write(path: Path, tree: Any) -> None:
    arrays: dict[str, Any] = {}
    tag_of = tags()

    def described(node: Any) -> Any:
        if isinstance(node, np.ndarray | np.generic | jax.Array):
            arrays[name := str(len(arrays))] = np.asarray(node)
            return {"array": name}
        kind = type(node)
        if kind in (list, tuple):
            return {kind.__name__: [*map(described, node)]}
        if isinstance(node, tuple) or dataclasses.is_dataclass(node):
            fields = node._asdict() if isinstance(node, tuple) else vars(node)  # type: ignore[attr-defined]
            tag = tag_of.get(kind) or [kind.__module__, kind.__name__]
            return {"class": tag, "fields": {k: described(v) for k, v in fields.items()}}
        return node

    structure = np.frombuffer(json.dumps(described(tree)).encode(), np.uint8)
    remove_partials(path)
    with replacing(path) as file:
        np.savez(file, allow_pickle=False, **arrays, **{STRUCTURE: structure})


def _class_of(tag: str | list[str], by_tag: dict[str, type]) -> Any:
    """A tag's class. A user's own is given by its module and its name."""
    if isinstance(tag, str):
        return by_tag[tag]
    module, name = tag
    if not _is_ours(module):
        return vars(sys.modules[module])[name]
    return by_tag.get(classes.tag_of(module, name)) or vars(importlib.import_module(module))[name]


def _built(node: Any, arrays: Any, by_tag: dict[str, type]) -> Any:
    if not isinstance(node, dict):
        return node
    if "array" in node:
        return arrays[node["array"]][()]
    if "class" not in node:
        ((sequence, items),) = node.items()
        return {"list": list, "tuple": tuple}[sequence](_built(x, arrays, by_tag) for x in items)
    kind = _class_of(node["class"], by_tag)
    fields = {name: _built(value, arrays, by_tag) for name, value in node["fields"].items()}
    if issubclass(kind, tuple) and kind.__bases__ == (tuple,) and "_fields" in vars(kind):
        return kind(**classes.fields_now(kind, fields))
    if not issubclass(kind, PyTree | PatchGeometry):
        raise TypeError(f"{kind.__name__} is not part of a model")
    vars(tree := object.__new__(kind)).update(fields)
    return tree


def read(path: Path) -> Any:
    """Read the tree; or from a file without a structure, its arrays by name."""
    with path.open("rb") as file:
        try:
            arrays = np.load(file)
            if STRUCTURE not in arrays:
                return {name: array[()] for name, array in arrays.items()}
            by_tag = {tag: kind for kind, tag in tags().items()}
            return _built(json.loads(arrays[STRUCTURE].tobytes()), arrays, by_tag)
        except MemoryError:
            raise
        except Exception as error:  # zipfile and NumPy raise many kinds.
            raise UserError(f"{path} is damaged: {error!r:.200}.") from None
