"""Draw the README's pictures of the two methods, from the shipped Fashion-MNIST sample.

python -m launch.train --config=small_gmcem_warp --workdir=runs/warps
python docs/pictures.py runs/warps
"""

import sys
from importlib.resources import files
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

from bda_jax import gp, heads
from launch import predictor
from launch.data.arrays import Split

DOCS = Path(__file__).parent
SAMPLE = dict(np.load(files("launch.data") / "sample" / "fashion_sample.npz"))
NO_TICKS = {"xticks": [], "yticks": []}
TROUSER, DRESS, SNEAKER, ANKLE_BOOT = 1, 3, 7, 9
COLUMNS = 10


def images_of(split: str, label: int) -> np.ndarray:
    """Return that class's images in a split of the sample, as uint8 [N, 28, 28, 1]."""
    return SAMPLE[f"x_{split}"][SAMPLE[f"y_{split}"] == label].reshape(-1, 28, 28, 1)


def draw_samples(workdir: str) -> None:
    """Draw the first training image of three classes, and the run's samples of each."""
    sampler = predictor.load(workdir).model.sampler
    classes = np.int32([TROUSER, DRESS, ANKLE_BOOT])
    real = np.stack([images_of("train", label)[0] for label in classes])
    sources = Split(real.repeat(COLUMNS, axis=0), classes.repeat(COLUMNS))
    samples = sampler.draw(0, sources).images.reshape(len(classes), COLUMNS, 28, 28)

    figure = plt.figure(figsize=(9, 2.7), layout="constrained")
    panels = figure.subfigures(1, 2, width_ratios=[1, COLUMNS], wspace=0.03)
    titles = "Real", "Samples from the learned generator"
    for panel, title, images in zip(panels, titles, (real[:, None], samples), strict=True):
        panel.suptitle(title)
        axes = panel.subplots(*images.shape[:2], subplot_kw=NO_TICKS)
        for axis, image in zip(axes.flat, images.reshape(-1, 28, 28), strict=True):
            axis.imshow(image, cmap="gray_r", vmin=0, vmax=255)
    figure.savefig(DOCS / "learned_samples.png", dpi=90)


def draw_patch_responses() -> None:
    """Fit a GP to sneakers and ankle boots, and draw its map of the first test images of each."""
    train = [images_of("train", label) for label in (SNEAKER, ANKLE_BOOT)]
    order = np.random.default_rng(0).permutation(sum(map(len, train)))
    images = np.float32(np.concatenate(train)[order] / 255)
    labels = np.repeat([0, 1], [len(each) for each in train])[order]
    test = np.concatenate([images_of("test", c)[: COLUMNS // 2] for c in (SNEAKER, ANKLE_BOOT)])

    layers = [gp.GridLayer(num_inducing=64, patch_size=5, lengthscale=0.8)]
    model = gp.tick_grid(jax.random.key(0), images, layers, grid_size=3, num_classes=2)
    fit = heads.sparse_gp(model, images, labels)
    responses = jax.jit(fit.posterior.patch_responses)(np.float32(test / 255))[..., 1]
    is_boot = responses.mean(axis=(1, 2)) > 0
    maps = responses - responses.mean(axis=0)  # Or the blank background would dominate.

    figure, axes = plt.subplots(
        2, COLUMNS, figsize=(9, 2.15), layout="constrained", subplot_kw=NO_TICKS
    )
    limit = np.quantile(abs(maps), 0.995)
    for (above, below), image, response, boot in zip(axes.T, test, maps, is_boot, strict=True):
        above.imshow(image, cmap="gray_r")
        above.set_title("Boot" if boot else "Sneaker", fontsize=10)
        below.imshow(response, cmap="RdBu_r", vmin=-limit, vmax=limit)
    axes[0, 0].set_ylabel("Image")
    axes[1, 0].set_ylabel("Patches")
    figure.savefig(DOCS / "patch_scores.png", dpi=90)


if __name__ == "__main__":
    draw_patch_responses()
    draw_samples(sys.argv[1])
