"""A posterior over a convolutional kernel's variance and the noise, by NumPyro's NUTS.

No adapter is needed: a kernel's constructor takes sampled values.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

from bda_jax import kernels


def noisy_bars(count: int) -> tuple[np.ndarray, np.ndarray]:
    """8x8 images of a short bar at a random place: flat for label 0, upright for label 1."""
    random = np.random.default_rng(0)
    images, labels = random.normal(0, 0.05, (count, 8, 8, 1)), np.arange(count) % 2
    for image, upright in zip(images, labels, strict=True):
        row, column = random.integers(2, 6, 2)
        image[row - upright : row + 1 + upright, column - 1 + upright : column + 2 - upright] += 1
    return images.astype(np.float32), labels


def model(x: jax.Array, y: jax.Array) -> None:
    variance = numpyro.sample("variance", dist.LogNormal(4.0, 2.0))
    noise = numpyro.sample("noise", dist.LogNormal(0.0, 1.0))
    kernel = kernels.PatchSum(kernels.RBF(variance), patch_shape=(3, 3))
    covariance = kernel(x, x) + noise**2 * jnp.eye(len(x))
    numpyro.sample("y", dist.MultivariateNormal(0.0, covariance), obs=y)


def main() -> dict[str, float]:
    images, labels = noisy_bars(16)
    sampler = MCMC(NUTS(model, max_tree_depth=4), num_warmup=50, num_samples=50, progress_bar=False)

    @jax.jit
    def sample(key, x, y):
        sampler.run(key, x, y)
        return sampler.get_samples()

    samples = sample(jax.random.key(0), images, 2.0 * labels - 1)
    return {f"median_{name}": float(np.median(values)) for name, values in samples.items()}


if __name__ == "__main__":
    print(main())
