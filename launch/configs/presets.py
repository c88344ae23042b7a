"""The named configs. A name is PRESET_METHOD, and its settings are a row of a table below."""

# ruff: noqa: C408

from typing import Any

from launch.configs.classifiers import DropoutConfig, GPConfig, NetworkConfig
from launch.configs.fixed import PmdaConfig, StandardConfig, TrivialConfig
from launch.configs.grid import GridConfig
from launch.configs.methods import AcganConfig, GmcemConfig, GmcemGPConfig
from launch.configs.one_pass import OnePassConfig
from launch.configs.pretrained import (
    PretrainedAnomalyConfig,
    PretrainedGmcemConfig,
    PretrainedGPConfig,
    PretrainedLinearConfig,
)
from launch.configs.shared import SHIPPED_SAMPLE, RunConfig
from launch.runtime.command import suggestion
from launch.runtime.console import UserError

Settings = dict[str, Any]

SOURCES = {
    "small": SHIPPED_SAMPLE,
    "mnist": "mnist",
    "fashion": "fashion_mnist",
    "cifar10": "cifar10",
    "cifar100": "cifar100",
}
_METHODS: dict[str, type[RunConfig]] = {
    "plain": NetworkConfig,
    "pmda": PmdaConfig,
    "standard": StandardConfig,
    "trivial": TrivialConfig,
    "gmcem": GmcemConfig,
    "gmcem_warp": GmcemConfig,
    "acgan": AcganConfig,
    "cnn": DropoutConfig,
    "convgp": GPConfig,
    "tick": GPConfig,
    "tick_grid": GridConfig,
    "gmcem_tick": GmcemGPConfig,
}
_GENERATIVE = GmcemConfig, GmcemGPConfig, AcganConfig
PAPER = "_paper"
"""Ends the name of a large preset's network config with the paper's network and training."""


def _names(preset: str) -> list[str]:
    networks = [method for method, kind in _METHODS.items() if issubclass(kind, NetworkConfig)]
    papers = [method + PAPER for method in networks if preset != "small"]
    return [f"{preset}_{method}" for method in [*_METHODS, *papers]]


NAMES = tuple(name for preset in SOURCES for name in _names(preset))

# What the rows share. A row lists only what differs from its class's defaults.
_CNN: Settings = dict(classifier="dropout_cnn", optimizer="adam", learning_rate=1e-3, l2=0.0)
_ADAM_AUTHENTICATOR: Settings = dict(authenticator_optimizer="adam", authenticator_rate=1e-3)
_WARPS: Settings = _ADAM_AUTHENTICATOR | dict(
    generator="warp",
    generator_rate=0.03,
    authenticator="outline",
    authenticity_weight=0.4,
    synthetic_weight=1.0,
    mixed_share=0.75,
)
# Calibrated on held-out images, the authenticator's loss is milder, so it needs more weight.
_TURNING_WARPS = _WARPS | dict(learn_turns=True, held_out_fraction=0.5, authenticity_weight=1.2)
# With N fixed, a GP's KL term outweighs the augmented likelihood.
_GP_WARPS: Settings = _TURNING_WARPS | dict(penalty_weight=0.02, mixed_share=0.0)
# The paper's generator collapses on CIFAR. The ramp lets it learn its classes from a classifier
# that has seen little but real images.
_CONDITIONAL: Settings = dict(
    generator="conditional",
    authenticator="projection",
    authenticator_optimizer="adam",
    authenticator_rate=2e-4,
    authenticity_weight=4.0,
    ramp=0.5,
    real_statistics=True,
)

_SMALL: Settings = dict(steps=1500, batch_size=64, schedule="cosine", max_image_size=32)
_SMALL_NETWORK = _SMALL | dict(
    classifier="small", optimizer="adam", learning_rate=5e-3, calibrate=True
)
_SMALL_GP = _SMALL | dict(
    steps=2000,
    stride=(2,),
    learning_rate=0.03,
    mean_rate=0.12,
    factor_rate=0.005,
    location_rate=0.1,
)
_SMALL_GENERATOR: Settings = dict(generator="small", generator_rate=1e-3, uniform_labels=False)
_SMALL_GMCEM = _SMALL_GENERATOR | _ADAM_AUTHENTICATOR
_SMALL_GMCEM |= dict(authenticator="small", synthetic_weight=0.2, ramp=0.8)


def _small_table() -> dict[str, Settings]:
    """Every network's update has 128 images, of which a generator's samples are a part."""
    network, gp = _SMALL_NETWORK | dict(batch_size=128), _SMALL_GP
    return {
        "plain": network,
        "pmda": network | dict(fresh=True, max_degrees=20.0),
        "standard": network | dict(max_shift=0.07),
        "trivial": network | dict(max_shift=0.07),
        "gmcem": _SMALL_NETWORK | _SMALL_GMCEM | dict(real_statistics=True, sample_shift=0.1),
        "gmcem_warp": network | _TURNING_WARPS | dict(uniform_labels=False),
        "acgan": _SMALL_NETWORK | _SMALL_GENERATOR,
        "cnn": _SMALL | _CNN | dict(steps=1000),
        "convgp": gp | dict(kernel="weighted"),
        "tick": gp,
        "gmcem_tick": gp | _SMALL_GMCEM | dict(steps=1500, num_inducing=(256,)),
        "gmcem_tick_warp": gp | _GP_WARPS | dict(uniform_labels=False),
    }


def _paper_table(epoch: int) -> dict[str, Settings]:
    """Networks train for 100 epochs, and GPs as in the shallow table of Dutordoir et al."""
    network: Settings = dict(steps=100 * epoch, eval_every=epoch, checkpoint_every=epoch)
    slides: Settings = dict(
        steps=50_000, batch_size=128, schedule="cosine", eval_every=2000, checkpoint_every=1000
    )
    gp = slides | dict(num_inducing=(1000,))
    return {
        "plain": network,
        "pmda": network,
        "standard": network,
        "trivial": network,
        "gmcem": network,
        "gmcem_conditional": network | _CONDITIONAL,
        "gmcem_warp": network | _TURNING_WARPS,
        "acgan": network,
        "cnn": slides | _CNN,
        "convgp": gp | dict(kernel="weighted"),
        "tick": gp,
        "gmcem_tick": gp,
        "gmcem_tick_conditional": gp | _CONDITIONAL,
        "gmcem_tick_warp": gp | _GP_WARPS,
    }


_FAST: Settings = dict(
    classifier="fast",
    optimizer="muon",
    muon_rate=0.08,
    learning_rate=0.015,
    schedule="linear",
    label_smoothing=0.2,
    l2=0.0,
    calibrate=True,
)
_CROPS: Settings = dict(flip="auto", max_shift=0.08, flip_averaging=True)
_FAST_GENERATOR: Settings = dict(generator="fast", generator_rate=2e-3, uniform_labels=False)
_FAST_GMCEM = _SMALL_GMCEM | _FAST_GENERATOR
_FAST_GMCEM |= dict(
    authenticity_weight=3.0, images_per_sample=4, synthetic_weight=0.1, real_statistics=True
)
# Once the classifier has learned the samples, it no longer holds them to their class. So they
# count late, when the generator's rate has nearly decayed.
_FAST_GMCEM |= dict(ramp_delay=0.75, ramp=0.2)


def _fast_table(**size: Any) -> dict[str, Settings]:
    """Every method sees as many real images."""
    network = _FAST | size
    return {
        "plain": network,
        "pmda": network | dict(fresh=True),
        "standard": network | _CROPS,
        "trivial": network | _CROPS,
        "gmcem": network | _CROPS | _FAST_GMCEM,
        "gmcem_warp": network | _TURNING_WARPS | dict(uniform_labels=False, flip_averaging=True),
        "acgan": network | _CROPS | _FAST_GENERATOR,
    }


def _small_fast_table() -> dict[str, Settings]:
    """On grey images the fast network gains little for three times the time, so `auto` chooses."""
    auto: Settings = dict(classifier="auto", optimizer="auto", width_multiplier=0.75)
    table = {m: row | auto for m, row in _small_table().items() if row.get("classifier") == "small"}
    for method in "standard", "trivial", "gmcem_warp":
        table[method]["flip_averaging"] = True
    return table


_FAST_TABLES = {
    "small": _small_fast_table(),
    "mnist": _fast_table(steps=1500, batch_size=200),
    "fashion": _fast_table(steps=5000, batch_size=200),
    "cifar10": _fast_table(steps=5000, batch_size=200),
    "cifar100": _fast_table(steps=5000, batch_size=200),
}
_TABLES = {
    "small": _small_table(),
    "mnist": _paper_table(epoch=600),
    "fashion": _paper_table(epoch=600),
    "cifar10": _paper_table(epoch=500),
    "cifar100": _paper_table(epoch=500),
}


_FROZEN: Settings = dict(
    batch_size=16, max_image_size=256, use_all_labels=True, log_every=10, checkpoint_every=200
)
_FINE_TUNED = _WARPS | dict(
    steps=200,
    batch_size=16,
    max_image_size=128,
    resolution=112,
    schedule="cosine",
    learning_rate=2e-3,
    uniform_labels=False,
    log_every=10,
    eval_every=50,
    checkpoint_every=50,
)
# These fit themselves to any data, so they have no presets.
PRETRAINED: dict[str, tuple[type[RunConfig], Settings]] = {
    "pretrained_tick": (PretrainedGPConfig, _FROZEN),
    "pretrained_linear": (PretrainedLinearConfig, _FROZEN),
    "pretrained_anomaly": (PretrainedAnomalyConfig, _FROZEN | {"resolution": 336}),
    "pretrained_gmcem_warp": (PretrainedGmcemConfig, _FINE_TUNED),
}


def _deep_settings(preset: str, depth: int, warm: bool) -> Settings:
    """What a GP's row changes to at a depth above 1."""
    if preset != "small":
        return dict(steps=300_000, batch_size=32, num_inducing=(384,))
    hidden = depth - 1
    # A stride saves most in the first layer, but a warm start keeps the shallow model's last one.
    if warm:
        return dict(steps=1500, num_inducing=(64,) * hidden + (384,), stride=(1,) * hidden + (2,))
    return dict(steps=1500, num_inducing=(64,) * hidden + (256,), stride=(2,) + (1,) * hidden)


_GRID: Settings = dict(batch_size=1000, max_image_size=32, log_every=5, checkpoint_every=20)
_DIGITS = _GRID | dict(whitening=0.0, ridge=1e-3)
_PHOTOGRAPHS = _GRID | dict(num_inducing=1792)
_DEEP_PHOTOGRAPHS = _GRID | dict(
    num_inducing=3584, grid_size=2, lengthscale=1.2, whitening=0.01, ridge=0.03
)
_DEEP_GREY: Settings = dict(num_inducing=1280, hidden_inducing=48, hidden_maps=24)
_DEEP_DIGITS = _DIGITS | dict(contrast=True, patch_size=2, lengthscale=0.7, map_patch_size=5)
_DEEP_DIGITS |= dict(num_inducing=1536, hidden_inducing=12, hidden_maps=12)
# A preset's `tick_grid` row at depth 1, and deeper.
_GRID_TABLE: dict[str, tuple[Settings, Settings]] = {
    "small": (
        _GRID | dict(batch_size=250, num_ridges=7),
        _GRID | dict(batch_size=250, num_ridges=7, hidden_inducing=48, hidden_maps=24),
    ),
    "mnist": (
        _DIGITS | dict(num_inducing=640, grid_size=4, patch_size=7, lengthscale=0.6),
        _DEEP_DIGITS,
    ),
    "fashion": (_GRID | dict(num_inducing=640, grid_size=4, whitening=0.1), _GRID | _DEEP_GREY),
    "cifar10": (_PHOTOGRAPHS, _DEEP_PHOTOGRAPHS),
    "cifar100": (_PHOTOGRAPHS, _DEEP_PHOTOGRAPHS),
}


def listing() -> str:
    """Every name, a preset to a line."""
    return "\n".join("  " + " ".join(line) for line in [*map(_names, SOURCES), [*PRETRAINED]])


def named(name: str, **overrides: Any) -> Any:
    """The config called `name`, with `overrides`.

    Other defaults follow `depth`, `generator` and `classifier`: a network other than `fast` brings
    the optimiser and length that suit it, which in a large preset are the paper's.
    """
    if name in PRETRAINED:
        kind, settings = PRETRAINED[name]
        config: Any = kind(**settings | overrides)
        if issubclass(kind, OnePassConfig) and config.resolution > 224:
            # The longer side, so that an oblong image keeps its pixels too.
            return kind(**settings | {"max_image_size": config.resolution * 3 // 2} | overrides)
        return config
    if name not in NAMES:
        raise UserError(
            f"Unknown config {name!r}.{suggestion(name, [*NAMES, *PRETRAINED])} "
            f"Give a .py file, or one of:\n{listing()}"
        )
    preset, method = name.removesuffix(PAPER).split("_", 1)
    kind, is_fast = _METHODS[method], method in _FAST_TABLES[preset] and not name.endswith(PAPER)
    is_fast &= overrides.get("classifier", "fast") in ("fast", "auto")
    table = _FAST_TABLES[preset] if is_fast else _TABLES[preset]
    if kind is GridConfig:
        settings = _GRID_TABLE[preset][overrides.get("depth", 1) != 1]
        return kind(**settings | Settings(data=SOURCES[preset]) | overrides)
    if method == "gmcem_warp":
        method, overrides = "gmcem", {"generator": "warp"} | overrides
    if preset.startswith("cifar") and issubclass(kind, _GENERATIVE) and not is_fast:
        overrides = {"generator": "conditional"} | overrides
    # GMCEM has a row for each generator that needs settings of its own.
    settings = table.get(f"{method}_{overrides.get('generator')}", table[method])
    depth, warm = overrides.get("depth", 1), bool(overrides.get("warm_start"))
    if issubclass(kind, GPConfig) and depth != 1:
        settings = settings | _deep_settings(preset, depth, warm)
    elif preset == "small" and warm:
        settings = settings | dict(num_inducing=(384,))
    return kind(**settings | Settings(data=SOURCES[preset]) | overrides)
