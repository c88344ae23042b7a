"""Any config as a scikit-learn classifier or regressor of images, or a detector of anomalies."""

import contextlib
import functools
import numbers
import signal
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, cast

import numpy as np
from jaxtyping import Bool, Float, Int
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    OutlierMixin,
    RegressorMixin,
    TransformerMixin,
)
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from launch.data import in_memory, targets
from launch.data.arrays import Raw, Source
from launch.features.encoders import TokenEncoder
from launch.inference import audit
from launch.inference.audit import DEFAULT_FOLDS, Audit
from launch.inference.detector import Detector
from launch.inference.predictor import Predictor
from launch.inference.regressor import Regressor
from launch.inference.trained import Trained
from launch.inference.uncertainty import DEFAULT_COVERAGE, Uncertainty
from launch.runs import kinds, run
from launch.runtime.console import UserError, notice
from launch.runtime.storage import replacing
from launch.workdir.folder import Workdir
from launch.workdir.migrations import pickles
from launch.workdir.own_data import Given
from launch.workdir.record import Record

__all__ = ["AnomalyDetector", "ImageClassifier", "ImageRegressor", "UserError"]

pickles.allow_former_pickles()


class _InvalidInput(UserError, ValueError):
    """scikit-learn's callers expect a `ValueError`."""


@contextlib.contextmanager
def _as_a_library() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise _InvalidInput(str(error)) from None
    except SystemExit as stop:
        if stop.code == 128 + signal.SIGINT:  # Saved after Ctrl-C, which should not end a notebook.
            raise KeyboardInterrupt from None
        raise


class _Estimator(BaseEstimator):
    _kind: ClassVar[type[Trained]]

    def __init__(
        self,
        config: str | Path = "pretrained_tick",
        settings: Mapping[str, Any] | None = None,
        workdir: str | Path | None = None,
    ) -> None:
        self.config = config
        self.settings = settings
        self.workdir = workdir

    def _learn(self, source: Source, pool: Any) -> None:
        settings = {"use_all_labels": True, **(self.settings or {}), "data": in_memory.NAME}
        if pool is not None:
            settings["unlabelled"] = in_memory.NAME
        if self.workdir is None:
            chosen = run.choose(str(self.config), settings)
            kinds.require(chosen.config, self._kind)
            data = run.load_data(chosen, None, Given(source, pool))
            self._predictor, _ = run.learn(Record.new(chosen, data.description), data)
        else:
            chosen, path = run.resolve(str(self.config), settings, str(self.workdir))
            kinds.require(chosen.config, self._kind)
            self._predictor, _ = run.train(chosen, Workdir(path), Given(source, pool))

    def _audited(self, given: Given, folds: int) -> Audit:
        audit.require_folds(folds)
        remedy = " An audit needs the images and labels of `fit`, in the same order."
        read = functools.partial(self._fitted.own_data, remedy, given=given)
        return self._fitted.audited(read(), folds, lambda: read(with_pool=True))

    def _write_own(self, folder: Workdir) -> None:
        """Write what the estimator knows and the model does not."""

    def _read_own(self, folder: Workdir) -> None:
        """Read what `_write_own` wrote."""

    @_as_a_library()
    def maps(self, X: Any) -> Float[np.ndarray, "N h w"]:
        """Each place's novelty, support for the image's label, or share of its value."""
        return self._fitted.maps(self._fitted.prepare(X))

    def save(self, path: str | Path) -> None:
        """Write the model to a new or empty folder, which `load` and the commands can open."""
        predictor, folder = self._fitted, Workdir(path)
        if folder.path.exists() and any(folder.path.iterdir()):
            raise UserError(f"{folder.path} is not empty. Save to a new folder.")
        self._write_own(folder)
        predictor.save(folder)

    @classmethod
    def load(cls, path: str | Path, trust_code: bool = False) -> Self:
        """What `save` wrote, or a run of `launch.train`, whose labels are its classes' names.

        Args:
            trust_code: Run the workdir's config.py even if no run of yours wrote it.
        """
        predictor = kinds.load(folder := Workdir(path, trust_code))
        chosen = predictor.record.choice
        settings = {name: value for name, value in vars(chosen.config).items() if name != "data"}
        settings = {name: value for name, value in settings.items() if value != in_memory.NAME}
        model = cls(chosen.file or chosen.name, settings)
        kinds.require(chosen.config, model._kind)
        model._predictor = predictor
        model._read_own(folder)
        return model

    @property
    def _fitted(self) -> Trained:
        check_is_fitted(self)
        return self._predictor

    def __setstate__(self, state: dict[str, Any]) -> None:
        if former := pickles.unpickled(state):
            kind = kinds.kind_of(former.record.choice.config)
            model = kind.model(former.record, former.learned)  # type: ignore[call-arg]
            state["_predictor"] = kind.trained(model, former.reference)
        super().__setstate__(state)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_predictor")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        return tags


class _Transformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _Estimator):
    @_as_a_library()
    def transform(self, X: Any) -> Float[np.ndarray, "N D"]:
        """The frozen backbone's embedding of each image, which is its last layer's class token.

        A convolutional network's is the mean of its last map. It does not depend on the labels.
        """
        images, encoder = self._fitted.prepare(X), self._fitted.model.encoder
        if not isinstance(encoder, TokenEncoder) or not (pooled := encoder.backbone.pooled):
            raise UserError(
                "transform gives a frozen backbone's features, and this config has none. "
                "pretrained_tick, pretrained_linear and pretrained_regression have one."
            )
        features = encoder.tokens(images, lambda x: pooled(x)[:, -1, 0].astype(np.float32))
        return features[np.arange(len(images))]

    @property
    def _n_features_out(self) -> int:
        return np.shape(self.transform(np.zeros((1, *self._fitted.image_shape), np.uint8)))[1]


class ImageClassifier(ClassifierMixin, _Transformer):
    """A scikit-learn classifier of images, which trains any config.

    Images are an array [N, H, W] or [N, H, W, C], or a list of paths, PIL images or arrays.

    Args:
        config: A config's name, or a .py file, as `launch.train` takes it.
        settings: The config's fields to change. `use_all_labels` is true unless it is among them.
        workdir: Where `fit` keeps logs, checkpoints and a report, and resumes or refits. With
            None, it writes nothing but the cache of tokens.

    Attributes:
        classes_: The labels, in the order of `predict_proba`'s columns.

    Examples:
        >>> import numpy as np
        >>> from launch.estimator import ImageClassifier
        >>> images = np.random.default_rng(0).integers(0, 100, (8, 28, 28), dtype=np.uint8)
        >>> images[4:] += 150
        >>> model = ImageClassifier(settings={"resolution": 28, "rare_patches": False})
        >>> model.fit(images, ["dark"] * 4 + ["light"] * 4).predict(images[[0, 7]]).tolist()
        ['dark', 'light']
    """

    _kind = Predictor

    @_as_a_library()
    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit to the images `X` and their labels `y`, of any type that can be sorted.

        The number -1 marks an unlabelled image, unless it is one of only two labels. `groups` has
        each image's patient or object, whose images are held out together.
        """
        given = _parted(X, y, groups)
        self._learn(given.source, given.pool)
        self.classes_ = given.classes
        if self.workdir is not None:
            self._write_own(Workdir(self.workdir))
        return self

    @_as_a_library()
    def predict_log_proba(self, X: Any) -> Float[np.ndarray, "N K"]:
        return self._fitted.judge(self._fitted.prepare(X)).log_probs

    def predict_proba(self, X: Any) -> Float[np.ndarray, "N K"]:
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        likeliest = self.predict_log_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

    @_as_a_library()
    def predict_uncertainty(self, X: Any, coverage: float = DEFAULT_COVERAGE) -> Uncertainty:
        """What `launch.predict --uncertainty` writes, with classes in the order of `classes_`."""
        return self._fitted.uncertainty(self._fitted.prepare(X), coverage)

    @_as_a_library()
    def accept(self, X: Any, max_error: float) -> Bool[np.ndarray, " N"]:
        """Which predictions can go unchecked, as `launch.predict --max_error` decides."""
        return self._fitted.accept(self._fitted.prepare(X), max_error)

    @_as_a_library()
    def suggest(self, X: Any, count: int) -> Int[np.ndarray, " M"]:
        """The places in `X` of up to `count` images to label next, as `launch.suggest` chooses."""
        return self._fitted.suggest(self._fitted.prepare(X), count)

    @_as_a_library()
    def audit(self, X: Any, y: Any, folds: int = DEFAULT_FOLDS, groups: Any = None) -> Audit:
        """What `launch.audit` writes, for the images, labels and groups that `fit` was given."""
        given = _parted(X, y, groups)
        found = self._audited(Given(given.source, given.pool), folds)
        of_name = dict(zip(self._fitted.class_names, self.classes_, strict=True))

        def as_parted(names: np.ndarray) -> np.ndarray:
            return np.array([of_name[name] for name in names], self.classes_.dtype)

        places = given.places[found.id.astype(int)]
        return Audit(places, as_parted(found.label), as_parted(found.suggested), found.suspicion)

    def _write_own(self, folder: Workdir) -> None:
        _write_classes(folder, self.classes_)

    def _read_own(self, folder: Workdir) -> None:
        self.classes_ = _read_classes(folder, self._predictor.class_names)


class ImageRegressor(RegressorMixin, _Transformer):
    """A scikit-learn regressor that predicts a count or a measurement for each image.

    Its arguments are those of `ImageClassifier`.

    Examples:
        >>> import numpy as np
        >>> from launch.estimator import ImageRegressor
        >>> images = np.random.default_rng(0).integers(0, 255, (10, 28, 28), dtype=np.uint8)
        >>> model = ImageRegressor(settings={"resolution": 28}).fit(images, np.linspace(0, 1, 10))
        >>> model.predict_interval(images[:3]).shape  # A lower and an upper end for each image.
        (3, 2)
    """

    _kind = Regressor

    def __init__(
        self,
        config: str | Path = "pretrained_regression",
        settings: Mapping[str, Any] | None = None,
        workdir: str | Path | None = None,
    ) -> None:
        super().__init__(config, settings, workdir)

    @property
    def _regressor(self) -> Regressor:
        return cast(Regressor, self._fitted)

    @_as_a_library()
    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit to the images `X` and their numbers `y`. `groups` are as in `ImageClassifier`."""
        self._learn(_with_targets(X, y, groups), None)
        return self

    @_as_a_library()
    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Return the values [N], and with `return_std` the GP's standard deviations too."""
        value, deviation = self._regressor.estimate(self._fitted.prepare(X))
        return (value, deviation) if return_std else value

    @_as_a_library()
    def predict_interval(
        self, X: Any, coverage: float = DEFAULT_COVERAGE
    ) -> Float[np.ndarray, "N 2"]:
        """The `lower` and `upper` of `launch.predict`. With too few labels, they are infinite."""
        regressor = self._regressor
        bounds = regressor.bounds(regressor.estimate(regressor.prepare(X)), coverage)
        if too_few := regressor.too_few(coverage):
            notice(f"Warning: the intervals are infinite. {too_few}")
        return bounds

    @_as_a_library()
    def novelty(self, X: Any) -> Float[np.ndarray, " N"]:
        """Larger for an image that is less like the training set."""
        return self._fitted.novelty(self._fitted.prepare(X))

    @_as_a_library()
    def suggest(self, X: Any, count: int) -> Int[np.ndarray, " M"]:
        """The places in `X` of up to `count` images to label next, as `launch.suggest` chooses."""
        return self._fitted.suggest(self._fitted.prepare(X), count)

    @_as_a_library()
    def audit(self, X: Any, y: Any, groups: Any = None) -> Audit:
        """What `launch.audit` writes, for the images, targets and groups that `fit` was given."""
        found = self._audited(Given(_with_targets(X, y, groups)), DEFAULT_FOLDS)
        return found._replace(id=found.id.astype(int))


class AnomalyDetector(OutlierMixin, _Estimator):
    """A scikit-learn outlier detector for images, which learns from normal images alone.

    Its arguments are those of `ImageClassifier`.

    Examples:
        >>> import numpy as np
        >>> from launch.estimator import AnomalyDetector
        >>> normal = np.random.default_rng(0).integers(0, 50, (10, 28, 28), dtype=np.uint8)
        >>> detector = AnomalyDetector(settings={"resolution": 28}).fit(normal)
        >>> detector.predict(255 - normal[:2]).tolist()  # -1 marks an anomaly.
        [-1, -1]
    """

    _kind = Detector

    def __init__(
        self,
        config: str | Path = "pretrained_anomaly",
        settings: Mapping[str, Any] | None = None,
        workdir: str | Path | None = None,
    ) -> None:
        super().__init__(config, settings, workdir)

    @_as_a_library()
    def fit(self, X: Any, y: Any = None, groups: Any = None) -> Self:
        """Every image of `X` is taken as normal, and `y` is ignored."""
        self._learn(_parted(X, None, groups, is_normal=True).source, None)
        return self

    @_as_a_library()
    def score_samples(self, X: Any) -> Float[np.ndarray, " N"]:
        """Minus the novelty, so lower is more unusual."""
        return -self._fitted.novelty(self._fitted.prepare(X))

    @property
    @_as_a_library()
    def offset_(self) -> float:
        """Minus the threshold of `false_alarm_rate`."""
        detector = cast(Detector, self._fitted)
        if detector.threshold is None:
            raise UserError(detector.too_few())
        return -detector.threshold

    def decision_function(self, X: Any) -> Float[np.ndarray, " N"]:
        """Negative for an anomaly."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> Int[np.ndarray, " N"]:
        """1 for a normal image, and -1 for an anomaly."""
        return np.where(self.decision_function(X) < 0, -1, 1)


def _is_missing(value: Any) -> bool:
    return value is None or str(value == value) != "True"  # pandas.NA is neither, even to itself.


def _checked_labels(count: int, y: Any, groups: Any) -> np.ndarray:
    """Return `y` as Python's objects, if it and any `groups` have one for each image."""
    given = column_or_1d(np.asarray(y, object), warn=True)
    for name, column in ("label", given), ("group", given if groups is None else groups):
        if np.shape(column) != (count,):
            raise UserError(f"Expected a {name} for each of {count} images, given {len(column)}.")
    return given


def _as_groups(groups: Any) -> np.ndarray:
    return np.array(["" if _is_missing(x) else str(x) for x in groups])


def _with_targets(X: Any, y: Any, groups: Any) -> Source:
    images = in_memory.gathered(X)
    given = _checked_labels(len(images), y, groups)
    values = np.array([np.nan if _is_missing(x) else x for x in given])
    groups = None if groups is None else _as_groups(groups)
    every = in_memory.taken(images, np.arange(len(images)))
    raw = Raw(every, values, "The training set", groups)  # type: ignore[arg-type]
    return targets.with_targets(Source({"train": raw}))


class _Parted(NamedTuple):
    """The labelled images, any unlabelled ones, and the former's places in `X`."""

    classes: np.ndarray
    source: Source
    pool: Any
    places: np.ndarray


def _parted(X: Any, y: Any, groups: Any, is_normal: bool = False) -> _Parted:
    images = in_memory.gathered(X)
    y = np.full(len(images), "normal") if is_normal else y
    given = _checked_labels(len(images), y, groups)
    if missing := [row for row, x in enumerate(given) if _is_missing(x)]:
        raise UserError(
            f"The label of image {missing[0]} is missing. -1 marks an unlabelled image."
        )
    is_pool = np.array([isinstance(x, numbers.Real) and x == -1 for x in given], bool)
    # Among words, NumPy turns the number into text.
    if not any(isinstance(x, str) and x.isdecimal() for x in given):
        is_pool |= given == "-1"
    # Beside only one other label, as in the common -1 and 1, it is a class.
    is_pool &= len(set(given[~is_pool])) != 1
    if is_pool.all():
        raise UserError("Every label is -1, which means unlabelled. Two classes need a label each.")
    places = np.flatnonzero(~is_pool)
    labels = np.array(given[places].tolist()) if is_pool.any() else column_or_1d(y)
    if all(isinstance(label, numbers.Real) for label in labels):
        check_classification_targets(np.array(labels.tolist()))
    classes, indices = np.unique(labels, return_inverse=True)
    groups = None if groups is None else _as_groups(groups)[places]
    raw = Raw(in_memory.taken(images, places), indices, "The training set", groups)  # type: ignore[arg-type]
    pool = in_memory.taken(images, np.flatnonzero(is_pool)) if is_pool.any() else None
    return _Parted(classes, Source({"train": raw}, tuple(map(str, classes))), pool, places)


def _write_classes(folder: Workdir, classes: np.ndarray) -> None:
    """Labels that NumPy could only pickle are saved as their text."""
    plain = np.array(classes.tolist()) if classes.dtype == object else classes
    with replacing(folder.classes_file) as file:
        np.save(file, plain.astype(str) if plain.dtype == object else plain, allow_pickle=False)


def _read_classes(folder: Workdir, names: tuple[str, ...]) -> np.ndarray:
    try:
        classes = np.load(folder.classes_file)
    except FileNotFoundError:
        return np.array(names)
    except (ValueError, EOFError) as error:
        raise UserError(f"{folder.classes_file} is damaged: {error}") from None
    # A kill during a refit can leave the last fit's.
    return classes if tuple(map(str, classes)) == names else np.array(names)
