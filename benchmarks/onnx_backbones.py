"""`pretrained_tick` on TrashNet, with DINOv2-small built in and as an ONNX file."""

from pathlib import Path
from typing import Any

import numpy as np
from sklearn.model_selection import train_test_split

from benchmarks.tables import Table, jobs_of, means_by
from launch.estimator import ImageClassifier

NUM_IMAGES, NUM_LABELS = 900, 300
BUILT_IN, AS_FILE = "Built in", "As an ONNX file"


def measure(data: Path, form: str, seed: int) -> dict[str, Any]:
    """Fit on the labels that `seed` draws, and return the error on the other images."""
    files = sorted(map(str, (data / "trashnet").glob("*/*")))
    files = np.random.RandomState(0).permutation(files)[:NUM_IMAGES].tolist()
    labels = [Path(file).parent.name for file in files]
    train, test, train_labels, test_labels = train_test_split(
        files, labels, train_size=NUM_LABELS, stratify=labels, random_state=seed
    )
    settings = {"backbone": str(data / "dinov2.onnx")} if form == AS_FILE else {}
    model = ImageClassifier(settings=settings).fit(train, train_labels)
    return {"error": 100 * (1 - model.score(test, test_labels))}


_JOBS = jobs_of(form=[BUILT_IN, AS_FILE], seed=range(3))
TABLES = {"onnx_backbone": Table(_JOBS, measure, means_by("form", "DINOv2-small", error="Error %"))}
