"""Typed configs. A user's own file subclasses one of these, and returns it from `get_config()`."""

from launch.configs.base import Config
from launch.configs.classifiers import DropoutConfig, GPConfig, NetworkConfig
from launch.configs.fixed import PmdaConfig, StandardConfig, TrivialConfig
from launch.configs.grid import GridConfig
from launch.configs.methods import AcganConfig, GmcemConfig, GmcemGPConfig
from launch.configs.one_pass import OnePassConfig
from launch.configs.presets import named
from launch.configs.pretrained import (
    PretrainedAnomalyConfig,
    PretrainedGmcemConfig,
    PretrainedGPConfig,
    PretrainedLinearConfig,
    PretrainedRegressionConfig,
)
from launch.configs.shared import RunConfig, Task, setting
from launch.runtime.console import UserError

__all__ = [
    "AcganConfig",
    "Config",
    "DropoutConfig",
    "GPConfig",
    "GmcemConfig",
    "GmcemGPConfig",
    "GridConfig",
    "NetworkConfig",
    "OnePassConfig",
    "PmdaConfig",
    "PretrainedAnomalyConfig",
    "PretrainedGPConfig",
    "PretrainedGmcemConfig",
    "PretrainedLinearConfig",
    "PretrainedRegressionConfig",
    "RunConfig",
    "StandardConfig",
    "Task",
    "TrivialConfig",
    "UserError",
    "named",
    "setting",
]
