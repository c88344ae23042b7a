import json

import pytest
from safetensors.numpy import save_file

from tests.pretrained import cases


@pytest.fixture(scope="package")
def backbone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backbone")
    (folder / "config.json").write_text(json.dumps(cases.RANDOM["dinov2"]))
    save_file(cases.random_arrays("dinov2"), folder / "model.safetensors")
    return folder


@pytest.fixture(scope="package")
def settings(backbone):
    return {"backbone": str(backbone), "resolution": 28, "batch_size": 10}
