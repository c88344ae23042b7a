"""GMCEM with your own classifier and generator, in a loop of your own.

The classifier is a Flax module. The generator is two plain functions: it adds noise to real
images, and learns how much each pixel can take.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from bda_jax import Batch, Generator, algorithms, metrics, nets

NUM_CLASSES = 3


class Perceptron(nn.Module):
    @nn.compact
    def __call__(self, images, train=False):
        features = nn.relu(nn.Dense(32)(images.reshape(len(images), -1)))
        return nn.Dense(NUM_CLASSES)(nn.Dropout(0.1)(features, deterministic=not train))


def init_noise(key, real_batch):
    log_scale = jnp.full(real_batch.images.shape[1:], -3.0)
    return log_scale, {}


def add_noise(log_scale, state, keys, labels, real_batch):
    noise = jax.vmap(lambda key: jax.random.normal(key, log_scale.shape))(keys)
    images = real_batch.images + jnp.exp(log_scale) * noise
    # The regulariser rewards entropy. Without it, the best noise is none.
    return images, jax.nn.one_hot(real_batch.labels, NUM_CLASSES), -0.1 * log_scale.mean(), state


def bars(key, count):
    """Noisy images whose class is the row that is bright."""
    labels = jnp.arange(count) % NUM_CLASSES
    bright = jax.nn.one_hot(2 * labels, 6)[:, :, None, None]
    return Batch.of(bright - 0.5 + 0.2 * jax.random.normal(key, (count, 6, 6, 1)), labels)


def main():
    key = jax.random.key(0)
    train, test = bars(jax.random.key(1), 30), bars(jax.random.key(2), 300)
    algorithm = algorithms.gmcem(
        nets.as_classifier(Perceptron()),
        Generator(init_noise, add_noise),
        nets.as_authenticator(nets.SmallAuthenticator(NUM_CLASSES, width=4)),
        num_train=len(train.labels),
        num_classes=NUM_CLASSES,
        classifier_optimizer=optax.adam(1e-2),
        generator_optimizer=optax.adam(1e-2),
    )
    state = algorithm.init(key, train)
    step = jax.jit(algorithm.step)
    for _ in range(200):
        state, _ = step(key, state, train)
    scores = metrics.classification_scores(algorithm.predict(key, state, test.images), test.labels)
    return {"error": scores["error"], "noise": float(jnp.exp(state.generator.params).mean())}


if __name__ == "__main__":
    print(main())
