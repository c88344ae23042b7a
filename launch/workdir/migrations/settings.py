"""The settings of runs that earlier releases began."""

import dataclasses
from typing import Any

from launch.configs import Config, NetworkConfig, OnePassConfig, RunConfig, choice, presets

_FORMER_FIELDS = {
    "token_precision": "float32",
    "pixel_statistics": "imagenet",
    "rare_patches": False,
    "tile_size": 0,
}
"""What runs did before a field was added in format 3, where that is not its default."""
_FIELDS_BEFORE_FORMAT_4 = {"patch_choice": "farthest"}


def former_defaults(name: str, overrides: dict[str, Any], version: int) -> dict[str, Any]:
    """The settings that make the named config what it was when workdirs had that format."""
    if version < 3 and name in ("pretrained_tick", "pretrained_linear"):
        return {"max_image_size": 256}
    if version >= 3 or name not in presets.NAMES:
        return {}
    config, defaults = presets.named(name, **overrides), dict[str, Any]()
    preset, _, method = name.removesuffix(presets.PAPER).partition("_")
    if isinstance(config, NetworkConfig) and method != "cnn":
        defaults["classifier"] = "small" if preset == "small" else "resnet18"
    if getattr(config, "generator", None) == "warp":
        defaults |= {"learn_turns": False, "held_out_fraction": 0.0, "authenticity_weight": 0.4}
    if name == "mnist_tick_grid" and overrides.get("depth", 1) != 1:
        defaults |= {"contrast": False, "patch_size": 0, "lengthscale": 0.8, "map_patch_size": 3}
        defaults |= {"num_inducing": 1280, "hidden_inducing": 48, "hidden_maps": 24}
    if version == 1 and preset.startswith("cifar") and method in ("gmcem", "gmcem_tick", "acgan"):
        defaults["generator"] = "paper"
    return defaults


def _field_names(kind: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(kind)}


def saved_settings(kind: type[RunConfig], saved: dict[str, Any], version: int) -> dict[str, Any]:
    """Before format 3, a closed-form config had the fields of gradient steps, and ignored them."""
    if version < 4:
        names = _field_names(kind)
        saved = {k: v for k, v in _FIELDS_BEFORE_FORMAT_4.items() if k in names} | saved
    if version >= 3:
        return saved
    ignored = _field_names(Config) - _field_names(kind) if issubclass(kind, OnePassConfig) else ()
    former = {name: value for name, value in _FORMER_FIELDS.items() if name in _field_names(kind)}
    return former | {name: value for name, value in saved.items() if name not in ignored}


def as_begun(
    name: str, overrides: dict[str, Any], saved: dict[str, Any], version: int
) -> dict[str, Any]:
    """`overrides`, with what else lets the command that began a run go on with it."""
    if version >= 3:
        return overrides
    kind = type(choice.choose(name).config)
    if not name.endswith(".py"):
        former = saved_settings(kind, {}, version) | former_defaults(name, overrides, version)
        return former | overrides
    # A user's file may build on any named config, so only the workdir knows its former settings.
    defaults = {f.name: f.default for f in dataclasses.fields(kind)}
    saved = saved_settings(kind, saved, version)
    return defaults | {k: v for k, v in saved.items() if k in defaults} | overrides
