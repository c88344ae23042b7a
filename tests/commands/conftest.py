import numpy as np
import pytest

from tests import tiny


@pytest.fixture(scope="package")
def stripes(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "stripes.npz"
    np.savez(path, **tiny.arrays(), class_names=["top", "middle", "bottom"])
    return path
