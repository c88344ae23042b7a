"""A convolutional kernel inside GPJax, trained by GPJax's own `fit`."""

import equinox as eqx
import gpjax
import jax
import lineax
import numpy as np
import optax

from bda_jax import kernels


class WholeMatrices(gpjax.kernels.computations.DenseKernelComputation):
    """GPJax's own version would hold every pair of images' patches at once."""

    def _cross_covariance(self, adapter, x, y):
        return adapter.kernel(adapter.images(x), adapter.images(y))

    def _diagonal(self, adapter, x):
        return lineax.DiagonalLinearOperator(adapter.kernel.diag(adapter.images(x)))


class GPJaxKernel(gpjax.kernels.AbstractKernel):
    """The adapter. GPJax's inputs are flat, so it holds their shape."""

    kernel: kernels.Kernel
    image_shape: tuple[int, int, int] = eqx.field(static=True)

    def __init__(self, kernel, image_shape):
        super().__init__(compute_engine=WholeMatrices())
        self.kernel, self.image_shape = kernel, image_shape

    def images(self, x):
        return x.reshape(-1, *self.image_shape)

    def __call__(self, x, y):
        return self.kernel(self.images(x), self.images(y))[0, 0]


def noisy_bars(count: int) -> tuple[np.ndarray, np.ndarray]:
    """8x8 images of a short bar at a random place: flat for label 0, upright for label 1."""
    random = np.random.default_rng(0)
    images, labels = random.normal(0, 0.05, (count, 8, 8, 1)), np.arange(count) % 2
    for image, upright in zip(images, labels, strict=True):
        row, column = random.integers(2, 6, 2)
        image[row - upright : row + 1 + upright, column - 1 + upright : column + 2 - upright] += 1
    return images, labels


def main() -> dict[str, float]:
    images, labels = noisy_bars(48)
    x, x_test = np.split(images.reshape(48, -1), 2)
    y, y_test = np.split(2.0 * labels - 1, 2)
    data = gpjax.Dataset(X=jax.numpy.asarray(x), y=jax.numpy.asarray(y[:, None]))
    kernel = GPJaxKernel(kernels.PatchSum(kernels.RBF(100.0), patch_shape=(3, 3)), (8, 8, 1))
    prior = gpjax.gps.Prior(mean_function=gpjax.mean_functions.Zero(), kernel=kernel)

    model, losses = gpjax.fit(
        model=prior * gpjax.likelihoods.Gaussian(),
        objective=lambda model, data: -gpjax.objectives.conjugate_mll(model, data),
        train_data=data,
        optim=optax.adam(0.1),
        num_iters=30,
        verbose=False,
    )
    mean = eqx.filter_jit(lambda model, x: model.predict(x, data).mean)(model, x_test)
    return {
        "first_loss": float(losses[0]),
        "last_loss": float(losses[-1]),
        "variance": float(model.prior.kernel.kernel.base.variance),
        "test_rmse": float(np.sqrt(np.mean((mean - y_test) ** 2))),
    }


if __name__ == "__main__":
    # GPJax works in float64.
    with jax.enable_x64(True):
        print(main())
