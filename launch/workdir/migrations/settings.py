"""The settings of runs that earlier releases began."""

import dataclasses
from typing import Any

from launch.configs import Config, OnePassConfig, RunConfig

_FORMER_VALUES: dict[int, dict[str, Any]] = {
    3: {
        "token_precision": "float32",
        "pixel_statistics": "imagenet",
        "rare_patches": False,
        "tile_size": 0,
    },
    4: {},
}
"""By the format that added a field, what runs did before then, where that is not its default."""


def _field_names(kind: type[RunConfig]) -> set[str]:
    return {field.name for field in dataclasses.fields(kind)}


def upgraded(
    kind: type[RunConfig],
    settings: dict[str, Any],
    format_version: int,
    first_format_version: int,
    platform: str,
) -> dict[str, Any]:
    """Return the settings with which `kind` does today what a run did with its saved `settings`.

    Args:
        format_version: The format in which `settings` were saved.
        first_format_version: The format that the run began with.
        platform: That of the devices that last trained it.
    """
    fields, is_closed_form = _field_names(kind), issubclass(kind, OnePassConfig)
    former: dict[str, Any] = {}
    for version, values in _FORMER_VALUES.items():
        if first_format_version < version:
            former |= {name: value for name, value in values.items() if name in fields}
    settings = former | settings
    if format_version < 3 and is_closed_form:
        # Such a config had the fields of gradient steps, and ignored them.
        ignored = _field_names(Config) - fields
        settings = {name: value for name, value in settings.items() if name not in ignored}
    is_frozen = is_closed_form and "backbone" in fields
    if format_version < 4 and is_frozen and platform != "cpu" and settings["precision"] == "auto":
        # On an accelerator, `auto` was bfloat16 for a frozen backbone too.
        settings["precision"] = "bfloat16"
    return settings
