"""Check the default device's numbers against float64 on the CPU, and fail if they are far.

python -m benchmarks.precision mnist.npz
"""

import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from bda_jax import gp, nets
from launch.runtime import devices


def _errors(
    function: Callable[..., Any], exact: Callable[..., Any], *arguments: Any
) -> list[float]:
    """The relative errors of the value and of a gradient in the first argument."""

    def value_and_gradient(function: Callable[..., Any], *arguments: Any) -> list[np.ndarray]:
        def both(first: Any, *rest: Any) -> Any:
            value, pullback = jax.vjp(lambda first: function(first, *rest), first)
            return value, pullback(value)

        return [np.asarray(ravel_pytree(part)[0]) for part in jax.jit(both)(*arguments)]

    found, arguments = value_and_gradient(function, *arguments), jax.device_get(arguments)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        wide = jax.tree.map(lambda x: x.astype(float) if x.dtype == np.float32 else x, arguments)
        expected = value_and_gradient(exact, *wide)
    return [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found, expected, strict=True)]


def _gp_errors(images: np.ndarray, depth: int, num_inducing: int) -> list[float]:
    classifier = gp.conv_gp_classifier(10, depth=depth, num_inducing=num_inducing)
    layer = classifier.init(jax.random.key(0), images)[0].layers[0]
    random, (size, outputs) = np.random.default_rng(0), layer.q.mean.shape
    factor = np.eye(size) / 2 + random.normal(0, 0.01, (outputs, size, size))
    q = gp.WhitenedGaussian(random.normal(size=(size, outputs)).astype(np.float32), factor)
    predict = type(layer).predict
    return _errors(predict, predict, layer.replace(q=q), (images[:4] + 1) / 2)


def _generator_errors(dtype: Any) -> list[float]:
    ours, exact = (nets.PaperGenerator(10, (32, 32, 3), dtype=d) for d in (dtype, None))
    inputs = np.random.default_rng(0).normal(size=(4, 100)).astype(np.float32), np.arange(4)
    return _errors(ours.apply, exact.apply, jax.jit(ours.init)(jax.random.key(0), *inputs), *inputs)


def main(data: str) -> None:
    images = np.load(data)["x_train"][:256].reshape(-1, 28, 28, 1).astype(np.float32) / 127.5 - 1
    dtype = jnp.bfloat16 if devices.has_accelerator() else jnp.float32
    checks = {
        "TICK layer, 1,000 inducing patches": (_gp_errors(images, 1, 1000), 1e-2),
        "Hidden layer, 384 inducing patches": (_gp_errors(images, 2, 384), 1e-2),
        f"The paper's generator, in {jnp.dtype(dtype)}": (
            _generator_errors(dtype),
            1e-1 if devices.has_accelerator() else 1e-2,
        ),
    }
    print("| Against float64 | Value's error | Gradient's error | Limit |\n|---|---|---|---|")
    for name, ((value, gradient), limit) in checks.items():
        print(f"| {name} | {value:.0e} | {gradient:.0e} | {limit:.0e} |")
    if not all(error < limit for errors, limit in checks.values() for error in errors):
        raise SystemExit("An error is over its limit.")


if __name__ == "__main__":
    devices.set_up()
    main(sys.argv[1])
