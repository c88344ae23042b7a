"""GPflow's sparse convolutional GP, compiled, at the sizes of `mnist_convgp`."""

import gpflow
import numpy as np
import tensorflow as tf
from gpflow.keras import tf_keras

from benchmarks.worker import Work, serve

BATCH, INDUCING, PATCH, CLASSES = 128, 1000, 5, 10


def _model(data: str, dtype: str, samples: int) -> tuple[gpflow.models.SVGP, np.lib.npyio.NpzFile]:
    gpflow.config.set_default_float(np.dtype(dtype).type)
    gpflow.config.set_default_jitter(1e-6 if dtype == "float64" else 1e-3)
    arrays = np.load(data)
    images = arrays["x_train"]
    kernel = gpflow.kernels.Convolutional(
        gpflow.kernels.SquaredExponential(), images.shape[1:3], [PATCH, PATCH]
    )
    patches = kernel.get_patches(_flat(images[:50])).numpy().reshape(-1, PATCH**2)
    chosen = np.random.default_rng(0).permutation(np.unique(patches, axis=0))[:INDUCING]
    likelihood = gpflow.likelihoods.Softmax(CLASSES)
    likelihood.num_monte_carlo_points = samples
    model = gpflow.models.SVGP(
        kernel,
        likelihood,
        gpflow.inducing_variables.InducingPatches(chosen),
        num_latent_gps=CLASSES,
        num_data=len(images),
    )
    return model, arrays


def _flat(images: np.ndarray) -> tf.Tensor:
    return tf.constant(images.reshape(len(images), -1) / 255, gpflow.default_float())


def step(data: str, dtype: str, xla: bool) -> Work:
    model, arrays = _model(data, dtype, samples=16)
    batch = _flat(arrays["x_train"][:BATCH]), tf.constant(arrays["y_train"][:BATCH, None], "int32")
    optimizer = tf_keras.optimizers.Adam(1e-3)

    @tf.function(jit_compile=xla)
    def update(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = model.training_loss((images, labels))
        variables = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        return loss

    return Work(lambda: tf.debugging.assert_all_finite(update(*batch), "GPflow diverged"))


def predict(data: str) -> Work:
    """In float32 under XLA, from GPflow's posterior, which factorises Kuu once.

    Of batches of 2, 5, 8, 20 and 100 images, 5 was the fastest on a CPU. A turn times a fifth
    of the images, which is a fifth of the same batches.
    """
    model, arrays = _model(data, "float32", samples=256)
    images, latent, batch_size = arrays["x_test"], model.posterior(), 5

    @tf.function(jit_compile=True)
    def probabilities(batch: tf.Tensor) -> tf.Tensor:
        mean, variance = latent.predict_f(batch)
        noise = tf.random.normal((256, *mean.shape))
        return tf.reduce_mean(tf.nn.softmax(mean + tf.sqrt(variance) * noise), axis=0)

    def run() -> list[np.ndarray]:
        starts = range(0, len(images) // 5, batch_size)
        return [probabilities(_flat(images[at : at + batch_size])).numpy() for at in starts]

    return Work(run, count=1 / 5)


if __name__ == "__main__":
    serve(step, predict)
