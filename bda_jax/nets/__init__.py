"""Networks as Flax modules, and wrappers that fit any module to the interfaces."""

from bda_jax.nets import siglip
from bda_jax.nets.adversarial import (
    FastGenerator,
    OutlineAuthenticator,
    PaperAuthenticator,
    PaperGenerator,
    SmallAuthenticator,
    SmallGenerator,
)
from bda_jax.nets.backbones import with_backbone
from bda_jax.nets.convnets import DropoutCNN, FastCNN, SmallCNN
from bda_jax.nets.dinov2 import DINOv2
from bda_jax.nets.pretrained import load_pretrained
from bda_jax.nets.resnets import ResNet18, ResNetpa, WideResNet
from bda_jax.nets.siglip import SigLIP
from bda_jax.nets.token_features import image_tokens, patch_features, token_features
from bda_jax.nets.tokens import Tokens
from bda_jax.nets.whitening import WhiteningStem
from bda_jax.nets.wrappers import as_authenticator, as_classifier, as_generator

__all__ = [
    "DINOv2",
    "DropoutCNN",
    "FastCNN",
    "FastGenerator",
    "OutlineAuthenticator",
    "PaperAuthenticator",
    "PaperGenerator",
    "ResNet18",
    "ResNetpa",
    "SigLIP",
    "SmallAuthenticator",
    "SmallCNN",
    "SmallGenerator",
    "Tokens",
    "WhiteningStem",
    "WideResNet",
    "as_authenticator",
    "as_classifier",
    "as_generator",
    "image_tokens",
    "load_pretrained",
    "patch_features",
    "siglip",
    "token_features",
    "with_backbone",
]
