"""pretrained_tick's error on several backbones, with the same labels and test images for each.

    python -m benchmarks.onnx_backbones --data=FOLDER facebook/dinov2-small dinov2.onnx

FOLDER has a folder for each class. Differences are from the first backbone, draw by draw.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from sklearn.model_selection import StratifiedShuffleSplit

from launch.estimator import ImageClassifier


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backbones", nargs="+")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--labels", type=int, default=300)
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--pixel_statistics", default="imagenet")
    flags = parser.parse_args()
    files = np.random.RandomState(0).permutation(sorted(map(str, flags.data.glob("*/*"))))
    files = files[: flags.images]
    labels = np.array([Path(file).parent.name for file in files])
    draws = StratifiedShuffleSplit(flags.draws, train_size=flags.labels, random_state=0)
    first = None
    for backbone in flags.backbones:
        settings = {"backbone": backbone, "pixel_statistics": flags.pixel_statistics}
        model, started = ImageClassifier(settings=settings), time.process_time()
        errors = np.array(
            [
                100 - 100 * model.fit([*files[a]], labels[a]).score([*files[b]], labels[b])
                for a, b in draws.split(files, labels)
            ]
        )
        first = errors if first is None else first
        print(
            f"{backbone}: error {errors.mean():.2f}% {errors.round(1)}, difference "
            f"{np.mean(errors - first):+.2f} ± {np.std(errors - first, ddof=1):.2f}, "
            f"{time.process_time() - started:.0f} CPU seconds",
            flush=True,
        )


if __name__ == "__main__":
    main()
