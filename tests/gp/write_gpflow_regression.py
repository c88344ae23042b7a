"""Writes gpflow_regression.json. Run it with a Python that has GPflow 2.11.2."""

import json
from pathlib import Path

import gpflow
import numpy as np

gpflow.config.set_default_jitter(1e-12)
random = np.random.default_rng(0)
X, TEST, Z = (random.uniform(size=(count, 2)).round(3) for count in (24, 3, 5))
Y = np.stack([3 + np.sin(5 * X[:, 0]), X.sum(1) ** 2], 1) + random.normal(0, 0.1, (24, 2))
Y = Y.round(3)
IMAGES = random.uniform(size=(24, 4, 4, 1)).round(2)
COUNTS = np.sum(IMAGES > 0.5, axis=(1, 2)) + 40.0


class Noise(gpflow.functions.Function):
    def __call__(self, x):
        return 0.02 + 0.3 * x[..., :1]


def regression(is_sparse, mean, noise):
    parts = {"mean_function": mean, "likelihood": gpflow.likelihoods.Gaussian(noise)}
    kernel = gpflow.kernels.Matern52(1.7, [0.6, 0.9])
    if is_sparse:
        return gpflow.models.SGPR((X, Y), kernel, Z.copy(), **parts)
    return gpflow.models.GPR((X, Y), kernel, **parts)


def results(model, test=TEST):
    mean, covariance = model.predict_f(test, full_cov=True)
    found = {"objective": -model.training_loss(), "mean": mean, "covariance": covariance}
    return {name: value.numpy().tolist() for name, value in found.items()}


def fitted(model):
    options = {"ftol": 1e-14, "gtol": 1e-8}
    optimizer = gpflow.optimizers.Scipy()
    optimizer.minimize(model.training_loss, model.trainable_variables, options=options)
    return model


def main():
    data = {"x": X, "y": Y, "z": Z, "test": TEST, "images": IMAGES, "counts": COUNTS}
    cases = {name: value.tolist() for name, value in data.items()}
    for name, is_sparse in ("exact", False), ("collapsed", True):
        constant = regression(is_sparse, gpflow.functions.Constant([2.5, 1.0]), 0.2)
        linear = gpflow.functions.Linear([[1.0, 0.5], [-2.0, 3.0]], [0.0, 0.0])
        cases[name] = {
            "constant": results(constant),
            "linear_with_noise_per_point": results(regression(is_sparse, linear, Noise())),
            "fitted": results(fitted(constant)),
        }
    kernel = gpflow.kernels.Convolutional(gpflow.kernels.RBF(100.0), [4, 4], [2, 2])
    gpflow.set_trainable(kernel.weights, False)
    flat = IMAGES.reshape(len(IMAGES), -1)
    model = gpflow.models.GPR((flat, COUNTS), kernel, gpflow.functions.Constant([48.0]))
    cases["fitted_patch_sum"] = results(fitted(model), 1 - flat[:3])
    Path(__file__).with_name("gpflow_regression.json").write_text(json.dumps(cases) + "\n")


if __name__ == "__main__":
    main()
