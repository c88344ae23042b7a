"""How far an ONNX file's results are from those that `launch.predict` gives."""

from collections.abc import Mapping

import numpy as np
import onnx
import onnxruntime
from jaxtyping import Int, UInt8

from bda_jax.heads import RegressionFit
from launch.data.examples import Pixels
from launch.data.slices import Slices
from launch.inference.trained import Trained
from launch.runtime.console import notice
from launch.shipping.graph import INPUT
from launch.shipping.onnx_file import refusal

_FLOAT32_TOLERANCE = 1e-3
_BFLOAT16_TOLERANCE = 0.05
"""Sums in another order round to other bfloat16 values, so no other program can match exactly."""
_MOST_IMAGES = 64


def patterns(image_shape: tuple[int, ...]) -> UInt8[np.ndarray, "3 H W C"]:
    """Return noise, smooth waves, and a mix of the two."""
    noise = np.random.RandomState(0).rand(*image_shape)
    waves = np.sin(np.indices(image_shape).sum(axis=0) * 5 / image_shape[0]) ** 2
    return (255 * np.stack([noise, waves, noise * waves])).astype(np.uint8)


def _some_rows(count: int) -> Int[np.ndarray, " N"]:
    return np.random.RandomState(0).permutation(count)[:_MOST_IMAGES]


def _some(images: Pixels) -> Pixels:
    return images[_some_rows(len(images))]


def _some_of(source: str, trained: Trained) -> Pixels:
    """Return a few of a source's images, without decoding the rest."""
    slices = Slices(trained.list_source(source), trained.record.data.form, source)
    rows = _some_rows(len(slices.images))
    return np.concatenate([slices.prepare(range(row, row + 1)) for row in rows])


def _unseen(trained: Trained) -> Pixels:
    """Return test and validation images, and then blends of two training images.

    A model is so sure of its training images, and of noise, that rounding does not show there.
    """
    data = trained.own_data(" Give --data some images, to measure a bfloat16 model's file on.")
    train = _some(data.train.images)
    blends = train // 2 + np.roll(train, 1, axis=0) // 2
    return np.concatenate([_some(data.test.images), _some(data.val.images), blends])[:_MOST_IMAGES]


def _results(contents: bytes, images: Pixels) -> dict[str, np.ndarray]:
    try:
        session = onnxruntime.InferenceSession(contents)
        # Two at a time show that the batch's axis is right, in little memory.
        parts = np.array_split(images, -(-len(images) // 2))
        found = [session.run(None, {INPUT: part}) for part in parts]
    except Exception as error:  # Its errors share no base class.
        raise refusal(f"ONNX Runtime says {error}") from None
    names = (output.name for output in session.get_outputs())
    return dict(zip(names, map(np.concatenate, zip(*found, strict=True)), strict=True))


def _in_words(found: Mapping[str, np.ndarray], right: Mapping[str, np.ndarray]) -> str:
    largest = (f"{np.abs(x - right[name]).max():.2g} in {name}" for name, x in found.items())
    words = f"the file differs from the model by up to {' and '.join(largest)}"
    if "probabilities" not in found:
        return words
    labels, right_labels = (x["probabilities"].argmax(axis=1) for x in (found, right))
    return f"{words}, and {np.sum(labels != right_labels)} of the labels differ"


def _units(trained: Trained) -> dict[str, tuple[float, float]]:
    """Return the origin and the unit of each output that has the user's own."""
    if not isinstance(fit := getattr(trained.model, "fit", None), RegressionFit):
        return {}
    centre, spread = np.array([fit.centre, fit.spread], float)
    return {"value": (centre, spread), "deviation": (0, spread)}


def _remedy(is_rounded: bool, origin: float, unit: float) -> str:
    if is_rounded:
        return ". It computes in bfloat16, so train it with --config.precision=float32"
    if abs(origin) * np.finfo(np.float32).eps > _FLOAT32_TOLERANCE * unit:
        return (
            f". Its float32 is too coarse for targets of {origin:.3g} that vary by {unit:.3g}, so "
            "subtract a constant from them"
        )
    return ""


def check(contents: bytes, trained: Trained, source: str | None) -> None:
    """State the file's difference from the model, and refuse a large one.

    Args:
        source: The images to compare them on. A float32 model needs none.
    """
    onnx.checker.check_model(contents)
    is_rounded = trained.record.task.dtype != np.float32
    if source:
        images, kind = _some_of(source, trained), f"images of {source}"
    elif is_rounded:
        images, kind = _unseen(trained), "images from the run's data"
    else:
        images, kind = patterns(trained.image_shape), "test patterns"
    right, found = trained.predicted(images), _results(contents, images)
    finding = f"{len(images)} {kind}, {_in_words(found, right)}"
    tolerance = _BFLOAT16_TOLERANCE if is_rounded else _FLOAT32_TOLERANCE
    for name, values in found.items():
        origin, unit = _units(trained).get(name, (0, 1))
        most = max(tolerance * np.abs(right[name] - origin).max(), _FLOAT32_TOLERANCE * unit)
        if not np.abs(values - right[name]).max() <= most:
            raise refusal(f"on {finding}{_remedy(is_rounded, origin, unit)}")
    notice(f"On {finding}.")
