"""DINOv2-small's forward pass, ours and that of `transformers`. Each imports only its own side."""

import numpy as np

from benchmarks.worker import Work, serve

NAME, BATCH = "facebook/dinov2-small", 8


def _images(side: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(-1, 1, (BATCH, side, side, 3)).astype(np.float32)


def ours(side: int) -> Work:
    import jax

    from launch.runtime import backbones, devices

    devices.set_up()
    module, variables = backbones.load(NAME, devices.compute_dtype("auto"))
    last_layer = jax.jit(lambda variables, images: module.apply(variables, images)[-1])
    variables, images = jax.device_put((variables, _images(side)))
    return Work(lambda: jax.block_until_ready(last_layer(variables, images)), BATCH)


def peer(side: int) -> Work:
    import torch
    from transformers import AutoModel

    on_gpu = torch.cuda.is_available()
    form = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    model = AutoModel.from_pretrained(NAME).eval().to(*form)
    images = torch.tensor(_images(side)).permute(0, 3, 1, 2).to(*form)

    @torch.inference_mode()
    def run() -> float:
        return model(images).last_hidden_state[0, 0, 0].item()

    return Work(run, BATCH)


if __name__ == "__main__":
    serve(ours, peer)
