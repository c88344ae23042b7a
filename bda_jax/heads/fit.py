"""What every head returns."""

from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import scipy
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from bda_jax._core.checks import require_at_least
from bda_jax._core.groups import Groups, can_be_held_out, numbered
from bda_jax.gp.link import ClassLink, boosts_of, fit_link
from bda_jax.interfaces import Moments
from bda_jax.kernels.pytree import PyTree

Inputs: TypeAlias = Any
"""An array [N, ...] or `ImageTokens`, or a sequence that gives one for an array of rows."""


class HeldOut(NamedTuple):
    """Some training examples' predictions, each by the fit without the example's whole group.

    Attributes:
        rows: Which examples, in rising order.
        variance: The latent variance; None for a model without one.
    """

    rows: Int[np.ndarray, " M"]
    log_probs: Float[np.ndarray, "M K"]
    variance: Float[np.ndarray, " M"] | None


class Support(NamedTuple):
    """Why a fit predicts what it does.

    Attributes:
        maps: Over the whole image: how unusual each place is, or its support for a class.
        weights: Each training example's weight in the prediction, or None if it is not known.
    """

    maps: Float[np.ndarray, "B h w"]
    weights: Float[np.ndarray, "B N"] | None


class Labelling(NamedTuple):
    """A training set's labels and groups, checked."""

    labels: Int[np.ndarray, " N"]
    groups: Groups
    num_classes: int
    equal_recall: bool
    prior_mean: Any = 0.0

    @classmethod
    def of(
        cls,
        inputs: Inputs,
        labels: ArrayLike,
        groups: ArrayLike | None,
        num_classes: int | None,
        equal_recall: bool = False,
    ) -> Self:
        given = np.asarray(labels)
        if given.shape != (len(inputs),) or given.dtype.kind not in "iu" or not given.size:
            raise ValueError(
                f"expected a whole-number label for each of {len(inputs)} inputs, "
                f"given {given.dtype} {list(given.shape)}"
            )
        num_classes = num_classes or int(given.max()) + 1
        require_at_least(2, num_classes=num_classes)
        if given.min() < 0 or given.max() >= num_classes:
            raise ValueError(
                f"expected labels from 0 to {num_classes - 1}, given {given.min()} to {given.max()}"
            )
        return cls(given.astype(int), numbered(groups, len(given)), num_classes, equal_recall)

    def take(self, rows: Int[np.ndarray, " M"]) -> Self:
        return self._replace(labels=self.labels[rows], groups=self.groups[rows])

    @property
    def targets(self) -> Float[np.ndarray, "N K"]:
        """The one-hot rows minus 1/K, and minus any prior mean."""
        one_hot = self.labels[:, None] == np.arange(self.num_classes)
        return one_hot.astype(np.float32) - np.float32(1 / self.num_classes) - self.prior_mean

    def boosted(
        self, rows: Int[np.ndarray, " M"], mean: Float[np.ndarray, "M K"]
    ) -> Float[np.ndarray, "M K"]:
        """Held-out means, with the further boost that a class would get without their group.

        Otherwise the class of the group that is left out is always the one that is short of labels.
        """
        counts, groups = np.bincount(self.labels, minlength=self.num_classes), self.groups
        of_groups = scipy.sparse.csr_array(
            (np.ones(len(groups)), (groups, self.labels)), (len(groups), len(counts))
        )
        ratios = boosts_of(counts - of_groups[groups[rows]].toarray()) / boosts_of(counts)
        return (ratios * (mean + 1 / len(counts)) - 1 / len(counts)).astype(np.float32)

    def calibrated(
        self,
        rows: Int[np.ndarray, " M"],
        mean: Float[np.ndarray, "M K"],
        variance: Float[np.ndarray, "M K"] | None = None,
    ) -> tuple[ClassLink, HeldOut]:
        """The link and its predictions, for a GP's held-out moments of `rows`, or for logits."""
        mean = mean if variance is None else self.boosted(rows, mean)
        fair = can_be_held_out(self.labels, self.groups)[rows]
        link = fit_link(
            mean[fair],
            None if variance is None else variance[fair],
            self.labels[rows[fair]],
            self.groups[rows[fair]],
            np.bincount(self.labels, minlength=self.num_classes),
            equal_recall=self.equal_recall,
            scale=1.0 if variance is None else None,
        )
        log_probs = np.asarray(link(mean, variance))
        return link, HeldOut(rows, log_probs, None if variance is None else variance[:, 0])


class Fit(PyTree):
    """A GP classifier, given its data.

    Attributes:
        posterior: Its `predict` gives the moments of a regression on centred one-hot labels.
        link: From those to probabilities, fitted to the held-out predictions.
        log_evidence: The labels' log marginal likelihood; None for a model without one.
    """

    posterior: Any
    link: ClassLink
    left_out: HeldOut
    log_evidence: Float[ArrayLike, ""] | None

    def latent(self, x: Any) -> Moments | None:
        """The mean and the variance [N, K]; None for a model that is no GP."""
        return self.posterior.predict(x)

    def log_probs(self, x: Any) -> Float[Array, "N K"]:
        return self.link(*self.posterior.predict(x))  # type: ignore[return-value]

    def features(self, x: Any) -> Float[ArrayLike, "N D"] | None:
        """Vectors in which like inputs are near each other; None if the model has none."""
        return None

    def training_features(self) -> Float[ArrayLike, "N D"] | None:
        """The `features` of the training examples that the fit holds; None if it holds none."""
        return None

    @property
    def batch_size(self) -> int | None:
        """How many inputs to predict at once; None leaves that to the caller."""
        return None

    @property
    def has_maps(self) -> bool:
        """Whether it has `support`."""
        return False

    def support(
        self,
        x: Any,
        classes: Int[np.ndarray, " B"],
        is_absent: Bool[np.ndarray, "B N"],
        shape: tuple[int, int],
    ) -> Support:
        """Explain each input's prediction of a class, without the absent training examples.

        `shape` is that of a map, unless the inputs have a grid of their own.
        """
        raise NotImplementedError

    def layers(self) -> list[Any]:
        """The layers to picture, each with a `kernel` and an `inducing` set."""
        return []

    def patch_responses(self, x: ArrayLike) -> Float[Array, "N rows columns K"] | None:
        """The last of those layers' response to each patch; None if it has no such map."""
        return None

    def ridge_scores(self) -> list[tuple[float, ...]]:
        """Each ridge that it tried, with its leave-one-out NLPD and its log evidence."""
        return []

    def set_aside(self) -> Int[np.ndarray, " M"]:
        """The training examples that it took for outliers, and did not learn from."""
        return np.zeros(0, int)

    def held_out(self) -> HeldOut:
        """Every training example's, or for `sparse_gp` those of about 2,000."""
        return self.left_out

    def all_held_out(self, inputs: Inputs, labels: ArrayLike, groups: ArrayLike) -> HeldOut:
        """Every training example's, given the training set again. `sparse_gp` makes a pass."""
        return self.left_out
