"""The stored named tuples whose fields have changed since format 3."""

from typing import Any

from launch.data.examples import Description
from launch.workdir.migrations import records
from launch.workdir.reference import Reference, SavedFit


def fields_now(kind: type, fields: dict[str, Any]) -> dict[str, Any]:
    """Return a stored tuple's fields as `kind` takes them today."""
    if kind is Description:
        return records.described(fields, version=3, first_version=3)._asdict()
    if kind is SavedFit:
        return fields | {"reference": fields["reference"] or Reference()}
    return fields
