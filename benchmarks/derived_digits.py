"""Write MNIST with each image turned by a uniform angle, for docs/results/augmentation.md.

python -m benchmarks.derived_digits mnist.npz rotated_180.npz
"""

import argparse

import numpy as np
from scipy import ndimage


def rotated(images: np.ndarray, random: np.random.Generator) -> np.ndarray:
    pairs = zip(images, random.uniform(-180, 180, len(images)), strict=True)
    return np.stack([ndimage.rotate(x, angle, reshape=False, order=1) for x, angle in pairs])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.derived_digits", description=__doc__)
    parser.add_argument("mnist")
    parser.add_argument("output")
    options, random = parser.parse_args(), np.random.default_rng(0)
    mnist = dict(np.load(options.mnist))
    turned = {name: rotated(mnist[name], random) for name in ("x_train", "x_test")}
    np.savez(options.output, **mnist | turned)


if __name__ == "__main__":
    main()
