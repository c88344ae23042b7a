"""DINOv2-small on image files: all of `launch.predict`'s work, and its peers' tokens alone.

Each side imports only its own libraries.
"""

import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.worker import Work, serve

NAME, SIDE, BATCH = "facebook/dinov2-small", 224, 8


def ours(folder: str, workdir: str) -> Work:
    from launch import predictor
    from launch.runtime import devices

    os.environ["BDA_JAX_TOKEN_CACHE_GB"] = "0"
    devices.set_up()
    model = predictor.load(workdir)

    def run() -> None:
        vars(model).pop("scorer", None), vars(model).pop("encoder", None)  # They remember tokens.
        model.judge(model.read(folder)[1])

    return Work(run, len(_files(folder)))


def _files(folder: str) -> list[Path]:
    return sorted(Path(folder).rglob("*.jpg"))


def _batches(folder: str, size: int) -> list[np.ndarray]:
    images = [Image.open(file).resize((SIDE, SIDE)) for file in _files(folder)]
    pixels = (np.array(images, np.float32) / 127.5 - 1).transpose(0, 3, 1, 2).copy()
    return np.split(pixels, len(images) // size)


def _model() -> Any:
    from transformers import AutoModel

    return AutoModel.from_pretrained(NAME).eval()


def transformers(folder: str) -> Work:
    import torch

    from benchmarks.torch_peer import DEVICE, HAS_BFLOAT16

    form = DEVICE, torch.bfloat16 if HAS_BFLOAT16 else torch.float32
    model = _model().to(*form)

    @torch.inference_mode()
    def run() -> None:
        for batch in _batches(folder, BATCH):
            model(torch.from_numpy(batch).to(*form)).last_hidden_state[0, 0, 0].item()

    return Work(run, len(_files(folder)))


def onnx_runtime(folder: str) -> Work:
    """In float32: its CPU provider has no products in bfloat16 on x86."""
    import onnxruntime
    import torch

    path, example = f"{folder}.onnx", torch.from_numpy(_batches(folder, 1)[0])
    torch.onnx.export(_model(), (example,), path, input_names=["x"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = os.cpu_count()
    session = onnxruntime.InferenceSession(path, options)
    return Work(
        lambda: [session.run(None, {"x": x}) for x in _batches(folder, 1)], len(_files(folder))
    )


if __name__ == "__main__":
    serve(ours, transformers, onnx_runtime)
