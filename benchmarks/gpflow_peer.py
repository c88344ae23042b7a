"""GPflow's sparse convolutional GP, compiled, at the sizes of `mnist_convgp`."""

import gpflow
import numpy as np
import tensorflow as tf
from gpflow.keras import tf_keras

from benchmarks.worker import Work, serve

BATCH, INDUCING, PATCH, CLASSES, SAMPLES = 128, 1000, 5, 10, 16


def _model(images: np.ndarray, dtype: str) -> gpflow.models.SVGP:
    gpflow.config.set_default_float(np.dtype(dtype).type)
    gpflow.config.set_default_jitter(1e-6 if dtype == "float64" else 1e-3)
    kernel = gpflow.kernels.Convolutional(
        gpflow.kernels.SquaredExponential(), images.shape[1:3], [PATCH, PATCH]
    )
    patches = kernel.get_patches(_flat(images[:50])).numpy().reshape(-1, PATCH**2)
    chosen = np.random.default_rng(0).permutation(np.unique(patches, axis=0))[:INDUCING]
    likelihood = gpflow.likelihoods.Softmax(CLASSES)
    likelihood.num_monte_carlo_points = SAMPLES
    return gpflow.models.SVGP(
        kernel,
        likelihood,
        gpflow.inducing_variables.InducingPatches(chosen),
        num_latent_gps=CLASSES,
        num_data=len(images),
    )


def _flat(images: np.ndarray) -> tf.Tensor:
    return tf.constant(images.reshape(len(images), -1) / 255, gpflow.default_float())


def step(data: str, dtype: str, xla: bool) -> Work:
    arrays = np.load(data)
    model = _model(arrays["x_train"], dtype)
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


if __name__ == "__main__":
    serve(step)
