"""Fit an exact patch-sum GP to convergence, here and in GPflow.

The target is a garment's area in pixels, from its image at half the size. Each side runs in a
process of its own, and fits twice: the first fit includes compiling.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).parents[1]
COUNT, SIDE, PATCH = 40, 14, 3
TOLERANCE = 1e-3

Parameters = dict[str, float]
Fit = Callable[[], tuple[Parameters, int]]


def data() -> tuple[np.ndarray, np.ndarray]:
    images = np.load(ROOT / "launch" / "data" / "sample" / "fashion_sample.npz")["x_train"][:COUNT]
    halved = images.reshape(COUNT, SIDE, 2, SIDE, 2, 1).mean((2, 4)) / 255
    return halved, (images.reshape(COUNT, -1) > 64).sum(1).astype(float)


def log_evidence(variance: float, lengthscale: float, noise: float, mean: float) -> float:
    """One judge for all sides, in float64."""
    x, y = data()
    patches = np.lib.stride_tricks.sliding_window_view(x[..., 0], (PATCH, PATCH), (1, 2))
    patches = patches.reshape(COUNT, -1, PATCH**2) / lengthscale
    halves = np.sum(patches**2, axis=2) / 2
    rows = [
        np.exp(patches @ own.T - halves[..., None] - half).mean((1, 2))
        for own, half in zip(patches, halves, strict=True)
    ]
    covariance = variance * np.array(rows) + noise * np.eye(COUNT)
    misfit = (y - mean) @ np.linalg.solve(covariance, y - mean)
    return -(misfit + np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2


def ours(steps: int = 500) -> Fit:
    from bda_jax import gp, kernels

    x, y = data()

    def fit() -> tuple[Parameters, int]:
        start = gp.ExactGP(kernels.PatchSum(kernels.RBF(), PATCH))
        model, trace = start.fit(x, y, steps=steps, return_trace=True)
        base = model.kernel.base
        found = {"variance": base.variance, "lengthscale": base.lengthscale}
        found |= {"noise": model.noise_variance, "mean": model.mean}
        return {name: float(value) for name, value in found.items()}, int(trace.steps)

    return fit


def theirs(dtype: str, xla: bool, start: Parameters | None) -> Fit:
    """On standardised targets, from GPflow's defaults or from `start`, and with our tolerance."""
    import gpflow

    gpflow.config.set_default_float(np.dtype(dtype).type)
    x, y = data()
    centre, scale = y.mean(), y.std()
    examples = x.reshape(COUNT, -1).astype(dtype), ((y[:, None] - centre) / scale).astype(dtype)
    kernel = gpflow.kernels.Convolutional(gpflow.kernels.RBF(), [SIDE] * 2, [PATCH] * 2)
    gpflow.set_trainable(kernel.weights, False)
    model = gpflow.models.GPR(examples, kernel, gpflow.functions.Constant())
    parts = {
        "variance": (kernel.base_kernel.variance, scale**2, 0),
        "lengthscale": (kernel.base_kernel.lengthscales, 1, 0),
        "noise": (model.likelihood.variance, scale**2, 0),
        "mean": (model.mean_function.c, scale, centre),
    }

    def read() -> Parameters:
        return {name: p.numpy().item() * unit + zero for name, (p, unit, zero) in parts.items()}

    first, optimizer, loss = start or read(), gpflow.optimizers.Scipy(), model.training_loss

    def fit() -> tuple[Parameters, int]:
        for name, (part, unit, zero) in parts.items():
            part.assign(np.full(part.shape, (first[name] - zero) / unit, dtype))
        # SciPy's tolerance is a fraction of the loss, which is under 1 for each example.
        options = {"options": {"ftol": TOLERANCE / COUNT}, "tf_fun_args": {"jit_compile": xla}}
        steps = optimizer.minimize(loss, model.trainable_variables, **options).nit
        return read(), int(steps)

    return fit


def timed(fit: Fit) -> dict[str, Any]:
    seconds = []
    for _ in range(2):
        began = time.process_time()
        found, steps = fit()
        seconds.append(time.process_time() - began)
    return {"seconds": seconds, "found": found, "steps": steps}


if __name__ == "__main__":
    settings = json.loads(sys.argv[1])
    print(json.dumps(timed(theirs(**settings) if settings else ours())))
