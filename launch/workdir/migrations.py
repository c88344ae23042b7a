"""What workdirs of earlier formats need, so that a config's defaults are free to change."""

import dataclasses
from typing import Any

from launch.configs import NetworkConfig, choice, presets
from launch.workdir.record import FORMAT_VERSION, Parsed


def former_defaults(name: str, overrides: dict[str, Any], version: int) -> dict[str, Any]:
    """The settings that make the named config what it was when workdirs had that format."""
    if version >= FORMAT_VERSION or name not in presets.NAMES:
        return {}
    config, defaults = presets.named(name, **overrides), dict[str, Any]()
    preset, _, method = name.removesuffix(presets.PAPER).partition("_")
    if isinstance(config, NetworkConfig) and method != "cnn":
        defaults["classifier"] = "small" if preset == "small" else "resnet18"
    if getattr(config, "generator", None) == "warp":
        defaults |= {"learn_turns": False, "held_out_fraction": 0.0, "authenticity_weight": 0.4}
    if version == 1 and preset.startswith("cifar") and method in ("gmcem", "gmcem_tick", "acgan"):
        defaults["generator"] = "paper"
    return defaults


def as_begun(name: str, overrides: dict[str, Any], begun: Parsed) -> dict[str, Any]:
    """`overrides`, with what else lets the command that began a run resume it."""
    if begun.first_format_version >= FORMAT_VERSION or not name.endswith(".py"):
        return former_defaults(name, overrides, begun.first_format_version) | overrides
    # A user's file may build on any named config, so only the workdir knows its former settings.
    fields = dataclasses.fields(choice.choose(name).config)
    defaults = {f.name: f.default for f in fields if f.default is not dataclasses.MISSING}
    return defaults | {k: v for k, v in begun.settings.items() if k in defaults} | overrides
