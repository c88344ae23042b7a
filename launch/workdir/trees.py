"""A tree of our own types as one .npz file, with its structure. Reading it runs no code.

The file names each class and its fields, so renaming one needs a migration. The zip format has
its own checksums.
"""

import dataclasses
import importlib
import json
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bda_jax.kernels import PatchGeometry
from bda_jax.kernels.pytree import PyTree
from launch.runtime.console import UserError
from launch.runtime.storage import remove_partials, replacing

STRUCTURE = "structure"


def write(path: Path, tree: Any) -> None:
    arrays: dict[str, Any] = {}

    def described(node: Any) -> Any:
        if isinstance(node, np.ndarray | np.generic | jax.Array):
            arrays[name := str(len(arrays))] = np.asarray(node)
            return {"array": name}
        if type(node) in (list, tuple):
            return {type(node).__name__: [*map(described, node)]}
        if isinstance(node, tuple) or dataclasses.is_dataclass(node):
            fields = node._asdict() if isinstance(node, tuple) else vars(node)  # type: ignore[attr-defined]
            kind = [type(node).__module__, type(node).__name__]
            return {"class": kind, "fields": {k: described(v) for k, v in fields.items()}}
        return node

    structure = np.frombuffer(json.dumps(described(tree)).encode(), np.uint8)
    remove_partials(path)
    with replacing(path) as file:
        np.savez(file, allow_pickle=False, **arrays, **{STRUCTURE: structure})


def _built(node: Any, arrays: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if "array" in node:
        return arrays[node["array"]][()]
    if "class" not in node:
        ((kind, items),) = node.items()
        return {"list": list, "tuple": tuple}[kind](_built(item, arrays) for item in items)
    (module, name), fields = (
        node["class"],
        {k: _built(v, arrays) for k, v in node["fields"].items()},
    )
    is_ours = module.partition(".")[0] in ("bda_jax", "launch")
    kind = vars(importlib.import_module(module) if is_ours else sys.modules[module])[name]
    if issubclass(kind, tuple) and kind.__bases__ == (tuple,) and "_fields" in vars(kind):
        return kind(**fields)
    if not issubclass(kind, PyTree | PatchGeometry):
        raise TypeError(f"{name} is not part of a model")
    vars(tree := object.__new__(kind)).update(fields)
    return tree


def read(path: Path) -> Any:
    """The tree; from a file without a structure, its arrays by name."""
    with path.open("rb") as file:
        try:
            arrays = np.load(file)
            if STRUCTURE not in arrays:
                return {name: array[()] for name, array in arrays.items()}
            return _built(json.loads(arrays[STRUCTURE].tobytes()), arrays)
        except MemoryError:
            raise
        except Exception as error:  # zipfile and NumPy raise many kinds.
            raise UserError(f"{path} is damaged: {error!r:.200}.") from None
