"""TICK with a grid of inducing variables, fitted in one pass."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bda_jax import gp, heads
from bda_jax.gp.invariances import invariant_grid
from bda_jax.interfaces import Images, Labels
from launch.configs.one_pass import OnePassConfig, TrainingSet
from launch.configs.shared import Task, setting
from launch.runtime.console import UserError

# Workdirs of format 2 find their shapes by these.
_SIZES = 32, 48, 64, 96, 128, 192, 256, 384, 512
_MOST_OPERATIONS = 2e12
_SAMPLED_IMAGES = 500


@dataclasses.dataclass(frozen=True, kw_only=True)
class GridConfig(OnePassConfig):
    """TICK on every pair of an inducing patch and a location of a grid, over any hidden layers."""

    depth: int = setting(
        1,
        "The number of layers, including the output layer. Each hidden layer halves the image's "
        "side.",
        1,
    )
    num_inducing: int = setting(
        0,
        "The number of inducing patches in the output layer. 0 takes as many as can be fitted in "
        "about a minute.",
        0,
    )
    grid_size: int = setting(3, "The side of the grid of inducing locations.", 1)
    patch_size: int = setting(
        0,
        "The side of a patch of pixels, up to half the image's side. 0 means 5 for grey images, "
        "and otherwise 3.",
        0,
    )
    lengthscale: float = setting(
        0.8,
        "The lengthscale of the kernel on patches of pixels, relative to the patches' median "
        "distance from their mean.",
        1e-3,
    )
    whitening: float = setting(
        0.02,
        "The ridge with which patches of pixels are whitened by ZCA. 0 turns whitening off.",
        0,
    )
    contrast: bool = setting(
        False,
        "Subtract each patch's own mean and use a homogeneous kernel, so that the first layer "
        "responds to edges.",
    )
    hidden_inducing: int = setting(128, "The number of inducing patches in each hidden layer.", 1)
    hidden_maps: int = setting(
        64, "How many principal components of a hidden layer's feature maps to keep.", 1
    )
    map_patch_size: int = setting(3, "The side of a patch of a hidden layer's maps.", 1)
    map_lengthscale: float = setting(
        1.2, "The relative lengthscale of the kernel on patches of a hidden layer's maps.", 1e-3
    )
    ridge: float = setting(
        0.01, "The noise variance, relative to the features' total variance.", 1e-9
    )
    num_ridges: int = setting(
        3,
        "How many values around config.ridge to try, two to a power of ten. The best by "
        "leave-one-out is kept.",
        1,
        21,
    )
    num_warps: int = setting(
        0,
        "Average the GP over this many affine transformations, whose ranges are chosen by the "
        "evidence. Try 16. 0 turns this off.",
        0,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_warps == 1:
            raise UserError("config.num_warps must be 0, or at least 2.")

    @property
    def objective_name(self) -> str:
        return "neg_log_evidence"

    def used_values(self, task: Task) -> dict[str, Any]:
        layers = self._layers(task)
        return {
            "num_inducing": layers[-1].num_inducing,
            "patch_sizes": [layer.patch_size for layer in layers],
        }

    def make_model(self, task: Task, images: Images, labels: Labels) -> gp.CollapsedGP:
        """`gp.tick_grid` on a random sample of the training images, with any invariances."""
        key = jax.random.fold_in(jax.random.key(self.seed), 0)
        options: Any = {"grid_size": self.grid_size, "num_classes": task.num_classes}
        build = functools.partial(gp.tick_grid, layers=self._layers(task), **options)
        model = jax.jit(build)(key, images)
        if not self.num_warps:
            return model
        return jax.jit(invariant_grid, static_argnums=3)(model, images, labels, self.num_warps)

    def make_fit(self, task: Task, data: TrainingSet) -> heads.Fit:
        """`heads.sparse_gp` of `make_model`'s GP."""
        rows = np.random.RandomState([self.seed, 0]).permutation(task.num_train)[:_SAMPLED_IMAGES]
        middle = (self.num_ridges - 1) / 2
        return heads.sparse_gp(
            self.make_model(task, data.inputs[rows], jnp.asarray(data.labels[rows])),
            data.inputs,
            data.labels,
            ridges=[self.ridge * 10 ** ((step - middle) / 2) for step in range(self.num_ridges)],
            total=data.total,
            **self.head_options(task, data),
        )

    def describe_fit(self, fit: heads.Fit) -> dict[str, float]:
        """The learned invariances' ranges."""
        ranges = dict(fit.posterior.features.warps.ranges) if self.num_warps else {}
        degrees = {"rotation_degrees": float(np.rad2deg(ranges.pop("rotation")))} if ranges else {}
        return degrees | {f"{name}_percent": 100 * float(value) for name, value in ranges.items()}

    def _layers(self, task: Task) -> list[gp.GridLayer]:
        (rows, columns, channels), layers = task.image_shape, []
        size = self.patch_size or (5 if channels == 1 else 3)
        layer = gp.GridLayer(0, size, self.lengthscale, self.whitening or None, None, self.contrast)
        for number in range(1, self.depth + 1):
            size = min(layer.patch_size, (min(rows, columns) + 1) // 2)
            layer = layer._replace(patch_size=size)
            rows, columns = rows - size + 1, columns - size + 1
            if number == self.depth:
                break
            layers.append(
                layer._replace(num_inducing=self.hidden_inducing, num_maps=self.hidden_maps)
            )
            rows, columns, channels = (rows + 1) // 2, (columns + 1) // 2, self.hidden_maps
            layer = gp.GridLayer(0, self.map_patch_size, self.map_lengthscale)
        count = self.num_inducing or self._affordable(task, rows * columns, size**2 * channels)
        return [*layers, layer._replace(num_inducing=count)]

    def _affordable(self, task: Task, num_patches: int, patch_length: int) -> int:
        """The most inducing patches whose fit takes under `_MOST_OPERATIONS`."""

        def operations(count: int) -> float:
            features = count * self.grid_size**2
            # An exponential costs about as much as 30 multiplications.
            per_warp = 2 * count * num_patches * (patch_length + 30)
            per_image = max(self.num_warps, 1) * per_warp + features**2
            return task.num_train * per_image + self.num_ridges * features**3

        return max(
            size for size in _SIZES if size == _SIZES[0] or operations(size) < _MOST_OPERATIONS
        )
