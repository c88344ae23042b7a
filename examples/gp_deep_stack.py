"""A deep convolutional GP, stacked layer by layer and trained on the ELBO."""

import jax
import numpy as np
import optax

from bda_jax import gp, kernels


def noisy_bars(count: int) -> tuple[np.ndarray, np.ndarray]:
    """8x8 images of a short bar at a random place: flat for label 0, upright for label 1."""
    random = np.random.default_rng(0)
    images, labels = random.normal(0, 0.05, (count, 8, 8, 1)), np.arange(count) % 2
    for image, upright in zip(images, labels, strict=True):
        row, column = random.integers(2, 6, 2)
        image[row - upright : row + 1 + upright, column - 1 + upright : column + 2 - upright] += 1
    return images.astype(np.float32), labels


def build(key: jax.Array, x: np.ndarray) -> gp.DeepGP:
    first_key, second_key = jax.random.split(key)
    response = kernels.PatchResponse(kernels.RBF(0.04, 3.0), patch_shape=(3, 3))
    hidden = gp.ConvLayer(
        response,
        gp.choose_inducing_patches(first_key, x, response.geometry, 8),
        num_maps=2,
        q=gp.WhitenedGaussian(np.zeros((8, 2)), 0.1),
    )
    tick = kernels.TICK(kernels.RBF(400.0), kernels.Matern32(lengthscale=10.0), patch_shape=(3, 3))
    inducing = gp.choose_inducing_patches(second_key, hidden.mean_function(x), tick.geometry, 16)
    return gp.DeepGP([hidden, gp.SparseGP(tick, inducing, num_outputs=2)])


def main() -> dict[str, float]:
    images, labels = noisy_bars(256)
    (x, x_test), (y, y_test) = np.split(images, 2), np.split(labels, 2)
    key = jax.random.key(0)
    model, optimizer = build(key, x), optax.adam(0.03)

    def loss(model, key, x_batch, y_batch):
        return -gp.elbo(model, gp.Softmax(), key, x_batch, y_batch, num_data=len(x))

    @jax.jit
    def step(model, optimizer_state, key, x_batch, y_batch):
        gradient = jax.grad(loss)(model, key, x_batch, y_batch)
        updates, optimizer_state = optimizer.update(gradient, optimizer_state)
        return optax.apply_updates(model, updates), optimizer_state

    optimizer_state = optimizer.init(model)
    for number, step_key in enumerate(jax.random.split(key, 300)):
        batch = (16 * number + np.arange(16)) % len(x)
        model, optimizer_state = step(model, optimizer_state, step_key, x[batch], y[batch])

    @jax.jit
    def evaluate(model):
        keys = jax.random.split(key, len(x_test))
        logits = model.sample(keys, x_test, num_samples=64, num_paths=4)
        correct = jax.nn.softmax(logits).mean(0).argmax(1) == y_test
        return {"test_accuracy": correct.mean(), "negative_elbo": loss(model, key, x, y)}

    return {name: float(value) for name, value in evaluate(model).items()}


if __name__ == "__main__":
    print(main())
