"""Stored classes as format 3 gave them: by their modules, and with their fields of that time."""

from typing import Any

from launch.data.examples import Description
from launch.workdir.migrations import records
from launch.workdir.reference import Reference, SavedFit


def tag_of(module: str, name: str) -> str:
    """Return the tag of a class that was stored by its module and its name."""
    return "LinearMap" if (module, name) == ("bda_jax.heads.probe", "Linear") else name


def fields_now(kind: type, fields: dict[str, Any]) -> dict[str, Any]:
    """Return a stored tuple's fields as `kind` takes them today."""
    if kind is Description:
        return records.described(fields, version=3, first_version=3)._asdict()
    if kind is SavedFit:
        return fields | {"reference": fields["reference"] or Reference()}
    return fields
