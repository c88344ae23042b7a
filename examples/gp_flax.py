"""A convolutional kernel as a feature layer of a Flax model, trained with the rest of it."""

import flax.linen as nn
import jax
import numpy as np
import optax

from bda_jax import kernels


def noisy_bars(count: int) -> tuple[np.ndarray, np.ndarray]:
    """8x8 images of a short bar at a random place: flat for label 0, upright for label 1."""
    random = np.random.default_rng(0)
    images, labels = random.normal(0, 0.05, (count, 8, 8, 1)), np.arange(count) % 2
    for image, upright in zip(images, labels, strict=True):
        row, column = random.integers(2, 6, 2)
        image[row - upright : row + 1 + upright, column - 1 + upright : column + 2 - upright] += 1
    return images.astype(np.float32), labels


class PatchFeatures(nn.Module):
    """An image's covariance with each of 16 learned patches, then a linear classifier."""

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        kernel = self.param("kernel", lambda key: kernels.PatchSum(kernels.RBF(), (3, 3)))
        inducing = self.param(
            "inducing", lambda key: kernels.InducingPatches(jax.random.uniform(key, (16, 9)))
        )
        return nn.Dense(2)(nn.LayerNorm()(kernel.kuf(inducing, images).T))


def main() -> dict[str, float]:
    images, labels = noisy_bars(64)
    (x, x_test), (y, y_test) = np.split(images, 2), np.split(labels, 2)
    model, optimizer = PatchFeatures(), optax.adam(0.03)
    variables = jax.jit(model.init)(jax.random.key(0), x)

    def loss(variables):
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(variables, x), y).mean()

    @jax.jit
    def step(variables, optimizer_state):
        updates, optimizer_state = optimizer.update(jax.grad(loss)(variables), optimizer_state)
        return optax.apply_updates(variables, updates), optimizer_state

    optimizer_state = optimizer.init(variables)
    for _ in range(100):
        variables, optimizer_state = step(variables, optimizer_state)

    predicted = np.argmax(jax.jit(model.apply)(variables, x_test), axis=1)
    return {
        "test_accuracy": float(np.mean(predicted == y_test)),
        "lengthscale": float(variables["params"]["kernel"].base.lengthscale),
    }


if __name__ == "__main__":
    print(main())
