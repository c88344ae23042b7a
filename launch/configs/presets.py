"""The named configs. A name is PRESET_METHOD, and has one `Row` in `ROWS`."""

# ruff: noqa: C408

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from launch.configs.classifiers import DropoutConfig, GPConfig, NetworkConfig
from launch.configs.fixed import PmdaConfig, StandardConfig, TrivialConfig
from launch.configs.grid import GridConfig
from launch.configs.methods import AcganConfig, GmcemConfig, GmcemGPConfig
from launch.configs.pretrained import (
    PretrainedAnomalyConfig,
    PretrainedGmcemConfig,
    PretrainedGPConfig,
    PretrainedLinearConfig,
    PretrainedRegressionConfig,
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
PAPER = "_paper"
"""Ends the name of a large preset's network config with the paper's network and training."""
LARGE = "_large"
"""Ends the name of a CIFAR network config that is sized for a node of accelerators."""


class Row(NamedTuple):
    """A named config.

    Attributes:
        settings: What differs from the defaults of `kind`.
        follows: From the overrides to the settings that go with their `depth`, `warm_start` or
            `resolution`.
        generators: For each `generator`, the settings that take the place of `settings`.
    """

    kind: type[RunConfig]
    settings: Settings
    follows: Callable[[Settings], Settings] | None = None
    generators: Mapping[str, Settings] = MappingProxyType({})


def _when_deep(**settings: Any) -> Callable[[Settings], Settings]:
    """Return a row's `follows` that gives `settings` at any depth above 1."""
    return lambda overrides: settings if overrides.get("depth", 1) > 1 else {}


def _generators(noise: Settings, **others: Settings) -> dict[str, Settings]:
    """Return a row's `generators`: `noise` for each one that `others` does not name."""
    return dict.fromkeys(["paper", "conditional", "small", "fast"], noise) | others


# Parts that several presets share.
_CNN: Settings = dict(classifier="dropout_cnn", optimizer="adam", learning_rate=1e-3, l2=0.0)
_ADAM_AUTHENTICATOR: Settings = dict(authenticator_optimizer="adam", authenticator_rate=1e-3)
_WARPS = _ADAM_AUTHENTICATOR | dict(
    generator="warp",
    generator_rate=0.03,
    authenticator="outline",
    authenticity_weight=0.4,
    synthetic_weight=1.0,
    mixed_share=0.75,
)
# Calibrated on held-out images, the authenticator's loss is milder, so it needs more weight.
_TURNING_WARPS = _WARPS | dict(learn_turns=True, held_out_fraction=0.5, authenticity_weight=1.2)
# These mix images themselves.
_RECOMBINING_WARPS = _TURNING_WARPS | dict(
    recombine=True, mixed_share=0.0, uniform_labels=False, flip_averaging=True
)
# With N fixed, a GP's KL term outweighs the augmented likelihood.
_GP_WARPS = _TURNING_WARPS | dict(penalty_weight=0.02, mixed_share=0.0)
_GRID: Settings = dict(batch_size=1000, max_image_size=32, log_every=5, checkpoint_every=20)


def _small_gp_layers(overrides: Settings) -> Settings:
    """Return a small GP's length and per-layer sizes, for its `depth` and `warm_start`."""
    hidden, is_warm = overrides.get("depth", 1) - 1, bool(overrides.get("warm_start"))
    if not hidden:
        return dict(num_inducing=(384,)) if is_warm else {}
    # A stride saves most in the first layer, but a warm start keeps the shallow model's last one.
    if is_warm:
        return dict(steps=1500, num_inducing=(64,) * hidden + (384,), stride=(1,) * hidden + (2,))
    return dict(steps=1500, num_inducing=(64,) * hidden + (256,), stride=(2,) + (1,) * hidden)


def _small_rows() -> dict[str, Row]:
    """Return the `small` preset's rows, by method."""
    small: Settings = dict(schedule="cosine", max_image_size=32)
    # Every network's update has 128 images, of which a generator's samples are a part.
    # On grey images the fast network gains little for three times the time, so `auto` chooses.
    network = small | dict(
        steps=1500,
        batch_size=128,
        classifier="auto",
        width_multiplier=0.75,
        optimizer="auto",
        learning_rate=5e-3,
        calibrate=True,
    )
    gp = small | dict(
        steps=2000,
        batch_size=64,
        stride=(2,),
        learning_rate=0.03,
        mean_rate=0.12,
        factor_rate=0.005,
        location_rate=0.1,
    )
    crops: Settings = dict(max_shift=0.07, flip_averaging=True)
    noise: Settings = dict(
        batch_size=64, generator="small", generator_rate=1e-3, uniform_labels=False
    )
    judged = _ADAM_AUTHENTICATOR | dict(authenticator="small", synthetic_weight=0.2, ramp=0.8)

    gmcem = network | noise | judged | dict(real_statistics=True, sample_shift=0.1)
    gmcem_warp = network | _RECOMBINING_WARPS
    gmcem_tick = gp | noise | judged | dict(steps=1500, num_inducing=(256,))
    generators = _generators(gmcem, warp=gmcem_warp)
    gp_generators = _generators(gmcem_tick, warp=gp | _GP_WARPS | dict(uniform_labels=False))
    return {
        "plain": Row(NetworkConfig, network),
        "pmda": Row(PmdaConfig, network | dict(fresh=True, max_degrees=20.0)),
        "standard": Row(StandardConfig, network | crops),
        "trivial": Row(TrivialConfig, network | crops),
        "gmcem": Row(GmcemConfig, gmcem, generators=generators),
        "gmcem_warp": Row(GmcemConfig, gmcem_warp, generators=generators),
        "acgan": Row(AcganConfig, network | noise),
        "cnn": Row(DropoutConfig, small | _CNN | dict(steps=1000, batch_size=64)),
        "convgp": Row(GPConfig, gp | dict(kernel="weighted"), _small_gp_layers),
        "tick": Row(GPConfig, gp, _small_gp_layers),
        "tick_grid": Row(
            GridConfig,
            _GRID | dict(batch_size=250, num_ridges=7),
            _when_deep(hidden_inducing=48, hidden_maps=24),
        ),
        "gmcem_tick": Row(GmcemGPConfig, gmcem_tick, _small_gp_layers, gp_generators),
    }


_FAST: Settings = dict(
    batch_size=200,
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
_FAST_GMCEM = _ADAM_AUTHENTICATOR | dict(
    authenticator="small",
    authenticity_weight=3.0,
    diversity_weight=5.0,
    images_per_sample=4,
    synthetic_weight=0.1,
    real_statistics=True,
    # Once the classifier has learned the samples, it no longer holds them to their class. So they
    # count late, when the generator's rate has nearly decayed.
    ramp_delay=0.75,
    ramp=0.2,
)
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
# The shallow table of Dutordoir et al., and their deep one.
_SLIDES: Settings = dict(
    steps=50_000, batch_size=128, schedule="cosine", eval_every=2000, checkpoint_every=1000
)
_SLIDES_GP = _SLIDES | dict(num_inducing=(1000,))
_DEEP_SLIDES = _when_deep(steps=300_000, batch_size=32, num_inducing=(384,))


def _large_rows(*, fast_steps: int, epoch: int, paper_generator: str, grid: Row) -> dict[str, Row]:
    """Return a large preset's rows, by method.

    Args:
        fast_steps: The fast network's length. `gmcem` takes a fifth more steps.
        epoch: The steps in one of the paper's 100 epochs.
        paper_generator: The generator of the rows that have the papers' size.
    """
    fast = _FAST | dict(steps=fast_steps)
    gmcem = fast | _CROPS | _FAST_GENERATOR | _FAST_GMCEM | dict(steps=fast_steps * 6 // 5)
    gmcem_warp = fast | _RECOMBINING_WARPS
    generators = _generators(gmcem, warp=gmcem_warp)

    paper: Settings = dict(steps=100 * epoch, eval_every=epoch, checkpoint_every=epoch)
    papers = _generators(paper, conditional=paper | _CONDITIONAL, warp=paper | _TURNING_WARPS)
    gp = _SLIDES_GP
    gps = _generators(gp, conditional=gp | _CONDITIONAL, warp=gp | _GP_WARPS)
    return {
        "plain": Row(NetworkConfig, fast),
        "pmda": Row(PmdaConfig, fast | dict(fresh=True)),
        "standard": Row(StandardConfig, fast | _CROPS),
        "trivial": Row(TrivialConfig, fast | _CROPS),
        "gmcem": Row(GmcemConfig, gmcem, generators=generators),
        "gmcem_warp": Row(GmcemConfig, gmcem_warp, generators=generators),
        "acgan": Row(AcganConfig, fast | _CROPS | _FAST_GENERATOR),
        "cnn": Row(DropoutConfig, _SLIDES | _CNN),
        "convgp": Row(GPConfig, gp | dict(kernel="weighted"), _DEEP_SLIDES),
        "tick": Row(GPConfig, gp, _DEEP_SLIDES),
        "tick_grid": grid,
        "gmcem_tick": Row(GmcemGPConfig, gps[paper_generator], _DEEP_SLIDES, gps),
        "plain_paper": Row(NetworkConfig, paper),
        "pmda_paper": Row(PmdaConfig, paper),
        "standard_paper": Row(StandardConfig, paper),
        "trivial_paper": Row(TrivialConfig, paper),
        "gmcem_paper": Row(GmcemConfig, papers[paper_generator], generators=papers),
        "gmcem_warp_paper": Row(GmcemConfig, papers["warp"], generators=papers),
        "acgan_paper": Row(AcganConfig, paper | dict(generator=paper_generator)),
        "cnn_paper": Row(DropoutConfig, _SLIDES | _CNN),
    }


_MNIST_GRID = Row(
    GridConfig,
    _GRID
    | dict(num_inducing=640, grid_size=4, patch_size=7, lengthscale=0.6, whitening=0.0, ridge=1e-3),
    _when_deep(
        num_inducing=1536,
        grid_size=3,
        patch_size=2,
        lengthscale=0.7,
        contrast=True,
        hidden_inducing=12,
        hidden_maps=12,
        map_patch_size=5,
    ),
)
_FASHION_GRID = Row(
    GridConfig,
    _GRID | dict(num_inducing=640, grid_size=4, whitening=0.1),
    _when_deep(num_inducing=1280, grid_size=3, whitening=0.02, hidden_inducing=48, hidden_maps=24),
)
_CIFAR_GRID = Row(
    GridConfig,
    _GRID | dict(num_inducing=1792),
    _when_deep(num_inducing=3584, grid_size=2, lengthscale=1.2, whitening=0.01, ridge=0.03),
)
_CIFAR = _large_rows(fast_steps=5000, epoch=500, paper_generator="conditional", grid=_CIFAR_GRID)


def _for_a_node(settings: Settings, wider: float = 4.0, larger: int = 10) -> Settings:
    """Return a fast network's settings with `wider` times its maps and `larger` times its batch.

    The steps stay, so the wider network has `larger` times the epochs. A larger batch's gradient is
    less noisy, and both of the classifier's rates rise as its cube root. Muon turns a filter bank
    of any width equally far, but Adam moves a logit by a sum over the maps, so its rate falls with
    the width. benchmarks/scaling.py has the runs. Any generator and authenticator stay the same.
    """
    faster = larger ** (1 / 3)
    return settings | dict(
        width_multiplier=wider,
        batch_size=larger * settings["batch_size"],
        muon_rate=round(faster * settings["muon_rate"], 2),
        learning_rate=round(faster / wider * settings["learning_rate"], 3),
        # Each of eight devices has more images than the whole of the smaller batch.
        batch_statistics="device",
    )


_CIFAR |= {
    method + LARGE: row._replace(
        settings=_for_a_node(row.settings),
        generators={name: _for_a_node(settings) for name, settings in row.generators.items()},
    )
    for method, row in _CIFAR.items()
    if row.settings.get("classifier") == "fast"
}
_PRESETS = {
    "small": _small_rows(),
    "mnist": _large_rows(fast_steps=1500, epoch=600, paper_generator="paper", grid=_MNIST_GRID),
    "fashion": _large_rows(fast_steps=5000, epoch=600, paper_generator="paper", grid=_FASHION_GRID),
    "cifar10": _CIFAR,
    "cifar100": _CIFAR,
}


def _image_size_for_resolution(overrides: Settings) -> Settings:
    """Return the `max_image_size` at which an oblong image has the pixels of `resolution`."""
    if "resolution" not in overrides:
        return {}
    resolution = overrides["resolution"]
    return dict(max_image_size=resolution * 3 // 2 if resolution > 224 else 256)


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
PRETRAINED = {
    "pretrained_tick": Row(PretrainedGPConfig, _FROZEN, _image_size_for_resolution),
    "pretrained_linear": Row(PretrainedLinearConfig, _FROZEN, _image_size_for_resolution),
    "pretrained_anomaly": Row(
        PretrainedAnomalyConfig,
        _FROZEN | dict(resolution=336, max_image_size=504),
        _image_size_for_resolution,
    ),
    "pretrained_regression": Row(PretrainedRegressionConfig, _FROZEN, _image_size_for_resolution),
    "pretrained_gmcem_warp": Row(PretrainedGmcemConfig, _FINE_TUNED),
}


def _on_data(row: Row, data: str) -> Row:
    source: Settings = dict(data=data)
    generators = {name: settings | source for name, settings in row.generators.items()}
    return row._replace(settings=row.settings | source, generators=generators)


ROWS = {
    f"{preset}_{method}": _on_data(row, SOURCES[preset])
    for preset, rows in _PRESETS.items()
    for method, row in rows.items()
} | PRETRAINED
NAMES = tuple(name for name in ROWS if name not in PRETRAINED)


def listing() -> str:
    """Return every name, a preset to a line."""
    lines = [[f"{preset}_{method}" for method in rows] for preset, rows in _PRESETS.items()]
    return "\n".join("  " + " ".join(line) for line in [*lines, list(PRETRAINED)])


def as_written(name: str, overrides: Settings) -> RunConfig:
    """Return the config called `name` with `overrides`, and nothing that goes with them."""
    if name not in ROWS:
        raise UserError(
            f"Unknown config {name!r}.{suggestion(name, ROWS)} "
            f"Give a .py file, or one of:\n{listing()}"
        )
    return ROWS[name].kind(**ROWS[name].settings | overrides)


def named(name: str, **overrides: Any) -> Any:
    """Return the config called `name`, with `overrides`.

    An override changes the field that it names. Only `generator`, `depth`, `warm_start` and
    `resolution` also bring defaults for other fields, which further overrides replace.
    """
    as_written(name, overrides)  # Refuses a bad name or value before anything follows from it.
    row = ROWS[name]
    settings = row.generators.get(overrides.get("generator", ""), row.settings)
    if row.follows:
        settings = settings | row.follows(overrides)
    return row.kind(**settings | overrides)
