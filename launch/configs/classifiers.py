"""The two kinds of classifier. As they stand, these configs train without augmentation."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, Self

import flax.linen as nn
import jax
import optax
from jaxtyping import Array

from bda_jax import Algorithm, Classifier, algorithms, gp, kernels, nets, optimizers
from bda_jax.interfaces import Images
from launch.configs.base import Config
from launch.configs.shared import Task, setting
from launch.runtime.console import UserError


@dataclasses.dataclass(frozen=True, kw_only=True)
class NetworkConfig(Config):
    """A neural classifier. The defaults are those of Tran et al. (2017)."""

    classifier: Literal[
        "resnet18",
        "resnetpa",
        "wide_resnet",
        "dropout_cnn",
        "small_resnet18",
        "small_resnetpa",
        "small",
        "fast",
        "auto",
    ] = setting(
        "resnet18",
        "The classifier's network. auto means fast for colour images, and small for others.",
    )
    stem: Literal["imagenet", "cifar"] = setting(
        "imagenet",
        "ResNet18's first layer. imagenet is 7x7 with stride 2 and pooling, and cifar is 3x3.",
    )
    width_multiplier: float = setting(
        1.0, "Multiplies the number of feature maps in each layer of the fast network.", 0
    )
    wide_depth: int = setting(28, "wide_resnet's depth: 10, 16, 22, 28 and so on.", 10)
    widen_factor: int = setting(2, "wide_resnet's width, in multiples of 16 maps.", 1)
    optimizer: Literal["adadelta", "adam", "adamw", "nesterov", "muon", "auto"] = setting(
        "adadelta",
        "The classifier's optimiser; set learning_rate with it. muon is Muon for filters and Adam "
        "for the rest, and auto is muon for the fast network and adam for others.",
    )
    muon_rate: float = setting(
        0.1,
        "Muon's peak learning rate. learning_rate applies to the parameters that it leaves to "
        "Adam.",
        0,
    )
    nesterov_momentum: float = setting(
        0.9, "The momentum of the optimiser nesterov, which is SGD with Nesterov momentum.", 0, 1
    )
    adamw_decay: float = setting(
        0.05,
        "The decoupled weight decay of the optimiser adamw. Biases and scales do not decay.",
        0,
    )
    weight_averaging: float = setting(
        0.0,
        "Predict with a moving average of the weights that has this decay, such as 0.999. 0 turns "
        "averaging off.",
        0,
        1,
    )
    l2: float = setting(
        1e-4,
        "The L2 penalty: this times the sum of the squared weights is added to the mean loss.",
        0,
    )
    dropout_samples: int = setting(
        0, "Predict by averaging this many passes with dropout on. 0 turns dropout off.", 0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.classifier in ("fast", "auto") and self.stem != "imagenet":
            raise UserError("config.stem is a ResNet18's: add --config.classifier=resnet18.")

    def slowness(self) -> str | None:
        if self.classifier in ("fast", "small", "auto"):
            return None
        return super().slowness()

    def make_network(self, task: Task, num_outputs: int) -> nn.Module:
        """A Flax module from images to `num_outputs` logits."""
        networks: dict[str, Callable[..., nn.Module]] = {
            "resnet18": partial(nets.ResNet18, stem=self.stem),
            "resnetpa": nets.ResNetpa,
            "wide_resnet": partial(
                nets.WideResNet, depth=self.wide_depth, widen_factor=self.widen_factor
            ),
            "dropout_cnn": nets.DropoutCNN,
            "small_resnet18": partial(nets.ResNet18, stem=self.stem, width=16),
            "small_resnetpa": partial(nets.ResNetpa, width=32, num_blocks=4),
            "small": nets.SmallCNN,
            "fast": partial(
                nets.FastCNN, width=max(round(self.width_multiplier * nets.FastCNN.width), 1)
            ),
        }
        networks["auto"] = networks["fast" if task.image_shape[2] == 3 else "small"]
        return networks[self.classifier](num_outputs, dtype=task.dtype)

    def make_classifier(self, task: Task, num_outputs: int) -> Classifier:
        """`make_network`'s module as a classifier, with the config's penalty."""
        return nets.as_classifier(
            self.make_network(task, num_outputs),
            l2_penalty=self.l2 * task.num_train,
            dropout_samples=self.dropout_samples,
            axis_name=self.statistics_axis(task),
        )

    def _is_fast(self, task: Task) -> bool:
        """Asked of `make_network`, which a user's config may replace."""
        return isinstance(self.make_network(task, task.num_classes), nets.FastCNN)

    def make_optimizer(self, task: Task) -> optax.GradientTransformation:
        """The one that `optimizer` names, at `learning_rate` under `schedule`."""
        rate = self.rate(self.learning_rate, task)
        if self.optimizer == "adadelta":
            return optax.adadelta(rate, rho=0.95, eps=1e-8)
        if self.optimizer == "muon" or (self.optimizer == "auto" and self._is_fast(task)):
            return optimizers.muon(self.rate(self.muon_rate, task), rate)
        if self.optimizer == "nesterov":
            return optax.sgd(rate, self.nesterov_momentum, nesterov=True)
        if self.optimizer == "adamw":
            is_kernel = partial(jax.tree.map, lambda leaf: leaf.ndim > 1)
            return optax.adamw(rate, weight_decay=self.adamw_decay, mask=is_kernel)
        return optax.adam(rate)

    def wrap_algorithm(self, algorithm: Algorithm, task: Task) -> Algorithm:
        if self.weight_averaging:
            algorithm = algorithms.with_weight_averaging(algorithm, self.weight_averaging)
        return super().wrap_algorithm(algorithm, task)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DropoutConfig(NetworkConfig):
    """The dropout network that GPs are compared with. Its result has its training objective."""

    width: int = setting(
        32, "The number of feature maps in dropout_cnn's first layer. The others scale with it.", 1
    )
    dropout_rate: float = setting(0.5, "dropout_cnn's dropout probability.", 0, 1)

    @property
    def objective_name(self) -> str:
        return "train_objective"

    def make_network(self, task: Task, num_outputs: int) -> nn.Module:
        """The Flax module that `classifier` names; `width` and `dropout_rate` shape dropout_cnn."""
        if self.classifier != "dropout_cnn":
            return super().make_network(task, num_outputs)
        return nets.DropoutCNN(num_outputs, self.width, self.dropout_rate, task.dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GPConfig(Config):
    """A convolutional GP. A per-layer setting takes one value, or one for each layer."""

    kernel: Literal["tick", "weighted"] = setting("tick", "The kernel of the GP's output layer.")
    depth: int = setting(1, "The number of GP layers, including the output layer.", 1)
    num_inducing: tuple[int, ...] = setting((384,), "The number of inducing patches in each layer.")
    patch_size: tuple[int, ...] = setting((5,), "The side of a patch, in each layer.")
    stride: tuple[int, ...] = setting((1,), "The step between patches, in each layer.")
    hidden_maps: tuple[int, ...] = setting(
        (10,), "The number of feature maps that each hidden layer gives."
    )
    full_covariance: bool = setting(
        False,
        "Draw a hidden layer's patches jointly, instead of independently. It is slower, and makes "
        "the ELBO a true bound.",
    )
    learning_rate: float = setting(
        0.01, "Adam's peak learning rate for the kernels and the inducing patches.", 0
    )
    mean_rate: float = setting(
        0.03, "Adam's peak learning rate for the inducing variables' means.", 0
    )
    factor_rate: float = setting(
        0.001,
        "Adam's peak learning rate for the Cholesky factor of the inducing variables' covariance.",
        0,
    )
    location_rate: float = setting(
        0.03, "Adam's peak learning rate for the inducing patches' locations.", 0
    )
    warm_start: str = setting("", "The workdir of a shallower GP to start from.")

    @property
    def objective_name(self) -> str:
        return "neg_elbo"

    @property
    def starts_from(self) -> str:
        return self.warm_start

    def for_cross_validation(self) -> Self:
        """Drop the warm start, which has seen every label."""
        return dataclasses.replace(self, warm_start="")

    def describe_layers(self, params: Any) -> list[Any]:
        """A subclass's own classifier need not be a `DeepGP`."""
        return list(params.layers) if isinstance(params, gp.DeepGP) else []

    def patch_responses(self, params: Any, images: Images) -> Array | None:
        if type(self).make_classifier is not GPConfig.make_classifier:
            return None  # A user's own classifier may scale the pixels in any way.
        keys = jax.random.split(jax.random.key(0), len(images))
        return jax.jit(gp.DeepGP.patch_responses)(params, keys, images)

    def make_patch_kernel(self, variance: Array, lengthscale: Array) -> kernels.Kernel:
        """A layer's kernel on flattened patches, given initial values that suit its input."""
        return kernels.RBF(variance, lengthscale)

    def make_classifier(self, task: Task, num_outputs: int) -> Classifier:
        """A convolutional GP of `depth` layers, each with a kernel from `make_patch_kernel`."""

        def per_layer(values: tuple[int, ...]) -> int | list[int]:
            return values[0] if len(values) == 1 else list(values)

        return gp.conv_gp_classifier(
            num_outputs,
            kernel=self.kernel,
            patch_kernel=self.make_patch_kernel,
            depth=self.depth,
            num_inducing=per_layer(self.num_inducing),
            patch_shape=per_layer(self.patch_size),
            strides=per_layer(self.stride),
            hidden_maps=per_layer(self.hidden_maps),
            full_covariance=self.full_covariance,
        )

    def make_optimizer(self, task: Task) -> optax.GradientTransformation:
        """Adam, with a rate for each kind of parameter."""
        peaks = {
            "mean": self.mean_rate,
            "factor": self.factor_rate,
            "location": self.location_rate,
            "other": self.learning_rate,
        }
        # The first gradients are far larger than later ones, so Adam must soon forget them.
        return optax.partition(
            {label: optax.adam(self.rate(peak, task), b2=0.99) for label, peak in peaks.items()},
            gp.parameter_labels,
        )
