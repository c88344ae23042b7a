import os

# Before JAX starts; the commands that tests run inherit both.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"

import jax
import pytest


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield
