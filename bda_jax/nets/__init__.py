"""The papers' networks as Flax Linen modules, and wrappers that fit any module to the interfaces."""

from bda_jax.nets.adversarial import ConvAuthenticator, PaperGenerator, SmallGenerator
from bda_jax.nets.convnets import DropoutCNN, SmallCNN
from bda_jax.nets.resnets import ResNet18, ResNetpa
from bda_jax.nets.wrappers import as_authenticator, as_classifier, as_generator

__all__ = [
    "ConvAuthenticator",
    "DropoutCNN",
    "PaperGenerator",
    "ResNet18",
    "ResNetpa",
    "SmallCNN",
    "SmallGenerator",
    "as_authenticator",
    "as_classifier",
    "as_generator",
]
