"""Models on a pretrained backbone."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from bda_jax import Classifier, heads, nets
from bda_jax.heads.support import uses_pool
from bda_jax.interfaces import Images, Params
from bda_jax.kernels.tokens import AnyTokens, ImageTokens, pooled_of
from bda_jax.nets import siglip
from bda_jax.nets.tokens import IMAGENET, PixelStatistics, TokenNetwork
from launch.configs.methods import GmcemBaseConfig
from launch.configs.one_pass import Backbone, OnePassConfig, TrainingSet
from launch.configs.shared import RunConfig, Task, setting
from launch.runtime import backbones, model_files
from launch.runtime.console import UserError, notice

if TYPE_CHECKING:
    from launch.runtime.onnx_backbone.network import Network

_MUCH_SMALLER = 3
_POOLED_SIDE, _MAP_SIDE = 4, 8
"""Of the grid of patches: a classifier's, and a regression's, whose maps it makes finer."""
_NAMED_STATISTICS = {"own": None, "imagenet": IMAGENET}

Features = Callable[[Params, Images], Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Pretrained(RunConfig):
    backbone: str = setting(
        "facebook/dinov2-small",
        "DINOv2, SigLIP or timm's ResNet18, as a Hugging Face name or a folder; or any image "
        "model, as a .onnx file.",
    )
    backbone_sha256: str = setting(
        "", "The SHA-256 of the backbone's weights. A run fills it in, and refuses other weights."
    )
    backbone_config_sha256: str = setting(
        "", "The SHA-256 of the backbone's configuration, which a run also fills in and checks."
    )
    backbone_revision: str = setting(
        "", "The backbone's commit or branch on the Hugging Face Hub. A run fills it in."
    )
    pixel_statistics: str = setting(
        "own",
        "The mean and deviation that normalise the backbone's RGB pixels in [0, 1]: its own, "
        "imagenet, or numbers such as 0.5/0.5 or 0.48,0.46,0.41/0.27,0.26,0.28.",
    )
    resolution: int = setting(
        224, "Images are resized for the backbone to the area of a square of this side.", 14, 4096
    )
    tile_size: int = setting(
        448,
        "Above this resolution, the backbone sees an image in tiles of this side. 0 turns tiling "
        "off.",
        0,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["pixel_statistics"] = self.pixel_statistics.lower()
        self._statistics()

    def _statistics(self) -> PixelStatistics | None:
        """Return those of `pixel_statistics`; None stands for the backbone's own."""
        if self.pixel_statistics in _NAMED_STATISTICS:
            return _NAMED_STATISTICS[self.pixel_statistics]
        try:
            mean, deviation = self.pixel_statistics.split("/")
            return PixelStatistics.of(mean.split(","), deviation.split(","))
        except ValueError:
            raise UserError(
                "config.pixel_statistics must be own, imagenet, or 1 or 3 means and positive "
                f"deviations such as 0.5/0.5, given {self.pixel_statistics!r}."
            ) from None

    @property
    def has_onnx_backbone(self) -> bool:
        return model_files.onnx_file_of(self.backbone) is not None

    def pinned(self) -> Self:
        pin = backbones.pin(self.backbone, self.backbone_revision)
        if self.backbone_sha256 not in ("", pin.sha256):
            raise UserError(
                f"The weights of {self.backbone} are not the run's: their SHA-256 is {pin.sha256}, "
                f"and config.backbone_sha256 is {self.backbone_sha256}. Put the run's own back."
            )
        if self.backbone_config_sha256 not in ("", pin.config_sha256):
            raise UserError(f"The JSON files of {self.backbone} are not the run's. Put those back.")
        return dataclasses.replace(
            self,
            backbone=pin.backbone,
            backbone_sha256=pin.sha256,
            backbone_config_sha256=pin.config_sha256,
            backbone_revision=pin.revision,
        )

    def check_shrinking(self, original_area: float, stored_area: int) -> None:
        factor = (original_area / min(self.resolution**2, stored_area)) ** 0.5
        if factor >= _MUCH_SMALLER:
            notice(
                f"The backbone sees the images {factor:.0f} times smaller, which can erase a small "
                "mark. A higher config.resolution keeps more, at a cost linear in the pixels."
            )

    def _pin(self) -> backbones.Pin:
        return backbones.pin(self.backbone, self.pinned().backbone_revision)

    def _features(self, module: TokenNetwork) -> Features:
        return nets.token_features(module, resolution=self.resolution, tile_size=self.tile_size)

    def _tokens(self, task: Task) -> tuple[Features, Params]:
        """A function from images to the config's tokens, and the weights that it takes."""
        if task.image_shape[2] not in (1, 3):
            raise UserError(
                f"A backbone takes grey or colour images, and these have {task.image_shape[2]} "
                "channels. A config that is not pretrained, such as small_trivial, takes any."
            )
        module, weights = self._module(task)
        return self._features(module), weights

    def _module(self, task: Task) -> tuple[TokenNetwork, Params]:
        module, weights = _load(self._pin(), jnp.dtype(task.dtype))
        if statistics := self._statistics():
            module = module.clone(statistics=statistics)
        return module, weights


@functools.lru_cache(maxsize=1)
def _load(pin: backbones.Pin, dtype: DTypeLike) -> tuple[nn.Module, Params]:
    """The weights stay on the host, so that no step can donate them."""
    return backbones.load(pin.backbone, dtype, pin.revision)


_class_directions = functools.lru_cache(maxsize=1)(backbones.class_directions)


def _summary(tokens: AnyTokens) -> Float[Array, "B 1 2 D"]:
    """The last layer's class token and mean patch token, on which DINOv2's authors probe."""
    last = pooled_of(tokens)[:, -1:].astype(np.float32)
    return last.__array_namespace__().stack([last[:, :, 0], last[:, :, 1:].mean(axis=2)], axis=2)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Frozen(_Pretrained, OnePassConfig):
    token_precision: Literal["float16", "float32"] = setting(
        "float16", "The type in which the backbone's tokens are kept and cached."
    )
    backbone_outputs: str = setting(
        "", "Which outputs of an ONNX backbone to use, from first layer to last, between commas."
    )

    def pinned(self) -> Self:
        pinned = super().pinned()
        if not self.has_onnx_backbone:
            if self.backbone_outputs:
                raise UserError("config.backbone_outputs is only for a backbone in a .onnx file.")
            return pinned
        if self.precision == "bfloat16":
            raise UserError(
                "An ONNX backbone computes in the precision of its export, so config.precision "
                "cannot be bfloat16. For speed on a GPU, export it in float16."
            )
        if (largest := self._network().largest) > float(np.finfo(self.token_precision).max):
            raise UserError(
                f"The outputs of {self.backbone} reach {largest:.3g}, which float16 cannot hold. "
                "Give --config.token_precision=float32."
            )
        return pinned

    def _network(self) -> "Network":
        """That of an ONNX backbone."""
        side = min(self.resolution, self.tile_size or self.resolution)
        pin = backbones.pin(self.backbone)
        return backbones.onnx_network(pin, self._statistics(), self.backbone_outputs, side)

    @property
    def _has_grid(self) -> bool:
        return not self.has_onnx_backbone or self._network().has_grid

    def _module(self, task: Task) -> tuple[TokenNetwork, Params]:
        if not self.has_onnx_backbone:
            return super()._module(task)
        network = self.pinned()._network().started(self.batch_size)
        side = math.isqrt(math.prod(network.input_size or (0,)))
        if side and side != self.resolution <= (self.tile_size or self.resolution):
            notice(
                f"The backbone takes one size, so config.resolution={self.resolution} only sets "
                f"how large images are stored. To match, give --config.resolution={side}."
            )
        return network, {}

    def compute_dtype(self, platform: str) -> DTypeLike:
        """Return float32 on every platform, unless `precision` is bfloat16.

        With bfloat16's rounding, a fit would predict differently from one machine to the next.
        """
        return jnp.bfloat16 if self.precision == "bfloat16" else jnp.float32

    def _pooled_features(self, module: TokenNetwork, side: int) -> Features:
        return nets.token_features(
            module,
            resolution=self.resolution,
            grid_size=side if self._has_grid else 1,
            tile_size=self.tile_size,
        )

    def _identity(self, task: Task) -> dict[str, Any]:
        """Return all that the tokens depend on but the image."""
        pin, is_tiled = self._pin(), 0 < self.tile_size < self.resolution
        return {
            "weights": pin.sha256,
            "configuration": pin.config_sha256,
            "pixel_statistics": self.pixel_statistics,
            "resolution": self.resolution,
            "tile_size": self.tile_size if is_tiled else 0,
            "products": jnp.dtype(task.dtype).name,
            "token_precision": self.token_precision,
        } | ({"outputs": self.backbone_outputs} if self.backbone_outputs else {})

    def make_backbone(self, task: Task) -> Backbone:
        """The config's tokens, rounded to `token_precision`."""

        def load() -> tuple[Features, Params]:
            tokens, weights = self._tokens(task)

            def rounded(weights: Params, images: Images) -> Any:
                exact = tokens(weights, images)
                return jax.tree.map(lambda part: part.astype(self.token_precision), exact)

            return rounded, weights

        identity = tuple(self._identity(task).items())
        return Backbone(identity, load, summary=lambda tokens: tokens, has_grid=self._has_grid)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Pooled(_Frozen):
    rare_patches: bool = setting(
        True, "Keep each image's most distinct patches, in which a GP can see a small mark."
    )
    patch_choice: Literal["soft", "farthest"] = setting(
        "soft", "How rare patches are chosen. With farthest, rounding can change a prediction."
    )

    def _features(self, module: TokenNetwork) -> Features:
        if self.rare_patches and self._has_grid:
            return nets.image_tokens(
                module,
                resolution=self.resolution,
                tile_size=self.tile_size,
                patch_choice=self.patch_choice,
            )
        pooled = self._pooled_features(module, _POOLED_SIDE)
        return lambda weights, images: ImageTokens(pooled(weights, images))

    def _identity(self, task: Task) -> dict[str, Any]:
        patches = self.patch_choice if self.rare_patches else "none"
        return super()._identity(task) | {"distinct_patches": patches}

    def make_backbone(self, task: Task) -> Backbone:
        """The `ImageTokens` of `backbone`."""
        return super().make_backbone(task)._replace(pooled=pooled_of)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PretrainedAnomalyConfig(_Frozen):
    """From normal images alone, a GP's variance at each patch finds and places what is unusual."""

    normal_class: str = setting(
        "",
        "The class without defects. By default it is the only class, or the one called good, "
        "normal or ok.",
    )
    false_alarm_rate: float = setting(
        0.1,
        "The largest fraction of new normal images to flag. A rate of 1/n needs n - 1 normal "
        "training images.",
        1e-6,
        0.4,
    )
    max_contamination: float = setting(
        0.25, "The largest fraction of the normal images to set aside as defective.", 0, 0.4
    )

    def pinned(self) -> Self:
        pinned = super().pinned()
        if not self._has_grid:
            raise UserError(
                f"pretrained_anomaly compares patches, and {self.backbone} gives only a vector "
                "for each image. Export its tokens or its maps."
            )
        return pinned

    def _features(self, module: TokenNetwork) -> Features:
        return nets.patch_features(module, resolution=self.resolution, tile_size=self.tile_size)

    def _identity(self, task: Task) -> dict[str, Any]:
        return super()._identity(task) | {"every_patch": True}

    def make_fit(self, task: Task, data: TrainingSet) -> heads.Fit:
        """`heads.anomaly_gp`."""
        return heads.anomaly_gp(
            data.inputs, groups=data.groups, max_contamination=self.max_contamination
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class PretrainedRegressionConfig(_Frozen):
    """A GP that predicts a count or a measurement, as a sum over the frozen backbone's patches."""

    num_inducing: int = setting(
        2000,
        "The most training images that the GP keeps. It learns from any others approximately.",
        2,
    )

    def _features(self, module: TokenNetwork) -> Features:
        return self._pooled_features(module, _MAP_SIDE)

    def _identity(self, task: Task) -> dict[str, Any]:
        return super()._identity(task) | {"grid_size": _MAP_SIDE}

    def make_backbone(self, task: Task) -> Backbone:
        """The class tokens of `backbone`, and its patch tokens pooled to 8 x 8."""
        return super().make_backbone(task)._replace(pooled=pooled_of)

    def used_values(self, task: Task) -> dict[str, Any]:
        return {"is_exact": task.num_train <= self.num_inducing}

    def make_fit(self, task: Task, data: TrainingSet) -> heads.Fit:
        """`heads.regression_gp`."""
        assert data.targets is not None
        return heads.regression_gp(
            data.inputs, data.targets, groups=data.groups, num_inducing=self.num_inducing
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class PretrainedGPConfig(_Pooled):
    """A GP with RBF, patch-sum and TICK kernels on the frozen backbone's tokens."""

    num_inducing: int = setting(
        2000,
        "The most training images that the GP keeps. It learns from any others approximately.",
        2,
    )
    text_prior: bool = setting(
        False,
        "Start from what the classes' names say about an image, according to config.text_backbone.",
    )
    text_backbone: str = setting(
        "google/siglip-base-patch16-224",
        "The SigLIP model for config.text_prior. The default is a download of 810 MB.",
    )
    text_backbone_sha256: str = setting(
        "", "The SHA-256 of the text backbone's weights, which a run fills in and checks."
    )

    def pinned(self) -> Self:
        if not self.text_prior:
            return super().pinned()
        if model_files.onnx_file_of(self.text_backbone):
            raise UserError(
                "config.text_backbone cannot be an ONNX file: class names need SigLIP's text tower "
                "and tokenizer. Give a Hugging Face name or a folder."
            )
        pin = backbones.pin(self.text_backbone)
        if self.text_backbone_sha256 not in ("", pin.sha256):
            raise UserError(
                f"The weights of {self.text_backbone} are not the run's. Put those back."
            )
        return dataclasses.replace(
            super().pinned(), text_backbone=pin.backbone, text_backbone_sha256=pin.sha256
        )

    def _tokens(self, task: Task) -> tuple[Features, Params]:
        """With `text_prior`, the tokens have each image's embedding by `text_backbone`."""
        tokens, weights = super()._tokens(task)
        if not self.text_prior:
            return tokens, weights
        module, text_weights = backbones.load(self.text_backbone, task.dtype)

        def with_embedding(both: Params, images: Images) -> ImageTokens:
            embedding = siglip.image_embeddings(module, both["text"], images)  # type: ignore[arg-type]
            return tokens(both["tokens"], images).replace(embedding=embedding)

        return with_embedding, {"tokens": weights, "text": text_weights}

    def _identity(self, task: Task) -> dict[str, Any]:
        identity = super()._identity(task)
        if self.text_prior:
            identity["text_weights"] = self.pinned().text_backbone_sha256
        return identity

    def class_directions(self, class_names: tuple[str, ...]) -> np.ndarray | None:
        """From embeddings to zero-shot logits; None without `text_prior`."""
        return _class_directions(self.text_backbone, class_names) if self.text_prior else None

    @property
    def objective_name(self) -> str:
        return "neg_log_evidence"

    def check_pool(self, num_train: int) -> None:
        """It learns from unlabelled images beside any number of labelled ones."""

    def used_values(self, task: Task) -> dict[str, Any]:
        return {"is_exact": task.num_train <= self.num_inducing}

    def make_fit(self, task: Task, data: TrainingSet) -> heads.Fit:
        """`heads.token_gp`."""
        fit = heads.token_gp(
            data.inputs,
            data.labels,
            pool=data.pool,
            class_directions=self.class_directions(task.class_names),
            num_inducing=self.num_inducing,
            **self.head_options(task, data),
        )
        if data.pool and not uses_pool(fit):
            notice("The pool is not used yet: the labels alone do no better than chance. Add some.")
        return fit


@dataclasses.dataclass(frozen=True, kw_only=True)
class PretrainedLinearConfig(_Pooled):
    """The baseline: cross-validated logistic regression on the frozen backbone's last layer."""

    held_out_name: ClassVar[str] = "cross-validation"

    def make_backbone(self, task: Task) -> Backbone:
        """The last layer's class token and mean patch token."""
        return super().make_backbone(task)._replace(summary=_summary)

    def make_fit(self, task: Task, data: TrainingSet) -> heads.Fit:
        """`heads.linear_probe`."""
        features = data.inputs[np.arange(task.num_train)]
        return heads.linear_probe(features, data.labels, **self.head_options(task, data))


@dataclasses.dataclass(frozen=True, kw_only=True)
class PretrainedGmcemConfig(_Pretrained, GmcemBaseConfig):
    """Fine-tunes the backbone under a linear layer, by Bayesian data augmentation."""

    backbone_rate: float = setting(1e-5, "Adam's peak learning rate for the backbone.", 0)
    calibrate: bool = setting(True, "Fit a temperature on the validation images after training.")

    def pinned(self) -> Self:
        if self.has_onnx_backbone:
            raise UserError(
                "An ONNX backbone cannot be fine-tuned, since ONNX Runtime gives no gradients. "
                "pretrained_tick uses it frozen."
            )
        return super().pinned()

    def init_size(self, task: Task) -> int:
        return 1

    def make_classifier(self, task: Task, num_outputs: int) -> Classifier:
        """The trainable backbone, under a linear layer."""
        tokens, weights = self._tokens(task)

        def features(weights: Params, images: Images) -> Images:
            return _summary(tokens(weights, images))

        head = nets.as_classifier(_Linear(num_outputs))
        return nets.with_backbone(features, weights, head, trainable=True)

    def make_optimizer(self, task: Task) -> optax.GradientTransformation:
        """Adam. The backbone's rate rises slowly, or an untrained head would distort it."""
        steps = task.schedule_steps
        rising = optax.warmup_cosine_decay_schedule(0, self.backbone_rate, steps // 3, steps)
        rates = {"head": self.rate(self.learning_rate, task), "backbone": rising}
        adams = {part: optax.adam(rate) for part, rate in rates.items()}
        return optax.partition(adams, {part: part for part in rates})


class _Linear(nn.Module):
    num_outputs: int

    @nn.compact
    def __call__(self, features: Images) -> Float[Array, "B K"]:
        rows = nn.LayerNorm(use_bias=False, use_scale=False)(jax.lax.collapse(features, 1))
        return nn.Dense(self.num_outputs, kernel_init=nn.initializers.zeros)(rows)
