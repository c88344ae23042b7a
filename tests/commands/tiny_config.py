"""GMCEM with dense networks, which compiles in a moment. Its SGD does not magnify rounding."""

import dataclasses

from launch import configs
from tests import tiny


@dataclasses.dataclass(frozen=True, kw_only=True)
class TinyConfig(configs.Config):
    def make_algorithm(self, task):
        return tiny.algorithm("gmcem", task.axis_name)


def get_config():
    return TinyConfig(image_size=tiny.SHAPE[0])
