"""A convolutional kernel inside tinygp."""

import jax
import numpy as np
import tinygp

from bda_jax import kernels


class TinygpKernel(tinygp.kernels.Kernel):
    """The adapter. Inputs keep their shape, [N, H, W, C]."""

    kernel: kernels.Kernel

    def evaluate(self, X1, X2):
        return self.kernel.evaluate(X1, X2)

    def __call__(self, X1, X2=None):
        # tinygp's own version would hold every pair of images' patches at once.
        return self.kernel.diag(X1) if X2 is None else self.kernel(X1, X2)


def noisy_bars(count: int) -> tuple[np.ndarray, np.ndarray]:
    """8x8 images of a short bar at a random place: flat for label 0, upright for label 1."""
    random = np.random.default_rng(0)
    images, labels = random.normal(0, 0.05, (count, 8, 8, 1)), np.arange(count) % 2
    for image, upright in zip(images, labels, strict=True):
        row, column = random.integers(2, 6, 2)
        image[row - upright : row + 1 + upright, column - 1 + upright : column + 2 - upright] += 1
    return images.astype(np.float32), labels


def main() -> dict[str, float]:
    images, labels = noisy_bars(48)
    (x, x_test), (y, y_test) = np.split(images, 2), np.split(2.0 * labels - 1, 2)

    @jax.jit
    def condition(kernel):
        process = tinygp.GaussianProcess(TinygpKernel(kernel), x, diag=0.01)
        log_evidence, posterior = process.condition(y, x_test)
        return log_evidence, posterior.loc

    log_evidence, mean = condition(kernels.PatchSum(kernels.RBF(100.0), patch_shape=(3, 3)))
    error = float(np.sqrt(np.mean((mean - y_test) ** 2)))
    return {"log_evidence": float(log_evidence), "test_rmse": error}


if __name__ == "__main__":
    print(main())
