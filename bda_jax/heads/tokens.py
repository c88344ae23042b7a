"""A GP on a pretrained network's tokens, for any number of examples."""

from typing import Any

import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from bda_jax._core.checks import require_at_least
from bda_jax._core.groups import stratified_order
from bda_jax.heads import support, text
from bda_jax.heads.batches import Mapped, covariance, in_batches, in_tiles, taken
from bda_jax.heads.evidence import maximise_evidence
from bda_jax.heads.exact import exact_fit, solved
from bda_jax.heads.fit import Fit, Inputs, Labelling, Support
from bda_jax.heads.observations import Direct, Observations, Projected
from bda_jax.heads.pool import can_guide, self_trained
from bda_jax.heads.sparse import SparseFit
from bda_jax.kernels import ImageTokens, RarePatchKernel, TokenKernel

_FEWEST_EVIDENCE_EXAMPLES, _MOST_EVIDENCE_EXAMPLES = 16, 1000
_BATCH_SIZE = 64
_READ_AT_ONCE = 1024


class _OnTokens(Fit):
    @property
    def batch_size(self) -> int:
        return _BATCH_SIZE

    @property
    def has_maps(self) -> bool:
        return True


class TokenFit(_OnTokens):
    """What `token_gp` returns.

    Attributes:
        inducing_rows: The training examples whose tokens it holds; None if it holds all.
    """

    inducing_rows: Int[np.ndarray, " M"] | None = None

    def features(self, x: Any) -> Float[ArrayLike, "N D"]:
        return self.posterior.prior.kernel.class_tokens(x)

    def training_features(self) -> Float[ArrayLike, "N D"] | None:
        return self.features(support.labelled_posterior(self).inputs)

    def support(
        self,
        x: Any,
        classes: Int[np.ndarray, " B"],
        is_absent: Bool[np.ndarray, "B N"],
        shape: tuple[int, int],
    ) -> Support:
        """Only the examples that it holds have a weight, and can be absent."""
        held = slice(None) if self.inducing_rows is None else self.inducing_rows
        weights = np.zeros(is_absent.shape, np.float32)
        weights[:, held] = support.example_weights(self, x, is_absent[:, held])
        return Support(support.support_maps(self, x, classes, is_absent[:, held], shape), weights)


class SparseTokenFit(_OnTokens, SparseFit):
    """A `sparse_gp` on tokens, which is how saved models of many examples may be held."""

    def features(self, x: Any) -> Float[ArrayLike, "N D"]:
        return self.posterior.features.kernel.class_tokens(x)

    def support(
        self,
        x: Any,
        classes: Int[np.ndarray, " B"],
        is_absent: Bool[np.ndarray, "B N"],
        shape: tuple[int, int],
    ) -> Support:
        return Support(support.support_maps(self, x, classes, is_absent, shape), None)


def token_gp(
    tokens: Inputs,
    labels: ArrayLike,
    *,
    groups: ArrayLike | None = None,
    pool: Inputs | None = None,
    class_directions: Float[np.ndarray, "K E"] | None = None,
    num_classes: int | None = None,
    equal_recall: bool = False,
    num_inducing: int = 2000,
) -> Fit:
    """A GP on centred one-hot labels, with a `TokenKernel` whose weights raise their evidence.

    Args:
        tokens: [N, L, T, D], as `nets.token_features` gives them, or `ImageTokens`. With distinct
            patches, the kernel is a `RarePatchKernel`.
        groups: Each example's. Held-out predictions leave out a whole group.
        pool: Unlabelled tokens, from which the mean learns too, unless its held-out
            predictions are no better than chance.
        class_directions: From embeddings to zero-shot logits, which are the prior mean.
            The tokens then need their `embedding`.
        equal_recall: Aim for the same recall in every class, and not for the fewest errors.
        num_inducing: The most examples that the fit holds. Up to this many, the GP is exact. Any
            others inform it through those, at a cost that is linear in their number.
    """
    require_at_least(2, num_inducing=num_inducing)
    labelling = Labelling.of(tokens, labels, groups, num_classes, equal_recall)
    order, num_firsts = _firsts_first(labelling)
    # With an object's further images, the evidence would reward whatever matches those.
    num_weighed = num_firsts if num_firsts >= _FEWEST_EVIDENCE_EXAMPLES else len(order)
    weighed = np.sort(order[: min(num_weighed, _MOST_EVIDENCE_EXAMPLES)])
    held = np.sort(order[:num_inducing])
    has_names = class_directions is not None
    kernel, noise, x, gram = _fitted_kernel(tokens, labelling, held, weighed, has_names)

    weight = np.float32(0)
    if class_directions is not None:
        scores = _zero_shot_scores(tokens, class_directions)
        targets = labelling.targets[held]
        precision = solved(gram + noise * np.eye(len(held)), targets).precision
        weight = np.float32(text.coefficient(scores[held], targets, precision))
        labelling = labelling._replace(prior_mean=weight * scores)

    is_exact = len(held) == len(order)
    observations: Observations
    if is_exact:
        observations = Direct(labelling.targets, noise)
    else:
        cross, diagonal = _covariances(kernel, tokens, held, x, gram)
        observations = Projected(labelling.targets, noise, cross, diagonal, held)
    fit = exact_fit(kernel, x, gram, observations, labelling)

    if pool is not None and len(pool) > 0 and can_guide(fit, labelling):
        of_pool = weight * _zero_shot_scores(pool, class_directions) if weight else 0.0
        unlabelled = Mapped(_prepared, kernel, pool)
        fit = self_trained(fit, gram, observations, labelling, unlabelled, of_pool)
    if class_directions is not None and weight:
        fit = fit.replace(posterior=text.WithPriorMean(fit.posterior, class_directions, weight))
    return TokenFit(**vars(fit), inducing_rows=None if is_exact else held)


def _firsts_first(labelling: Labelling) -> tuple[Int[np.ndarray, " N"], int]:
    """Return the rows with one of each group and label first, and the number of those.

    Both parts have the classes in proportion.
    """
    order = stratified_order(labelling.labels, labelling.groups)
    pairs = np.array([labelling.labels[order], labelling.groups[order]])
    firsts = np.sort(np.unique(pairs, axis=1, return_index=True)[1])
    others = np.delete(order, firsts)
    if len(others):
        others = others[stratified_order(labelling.labels[others], np.arange(len(others)))]
    return np.concatenate([order[firsts], others]), len(firsts)


def _fitted_kernel(
    tokens: Inputs,
    labelling: Labelling,
    held: Int[np.ndarray, " M"],
    weighed: Int[np.ndarray, " R"],
    has_names: bool,
) -> tuple[Any, float, Any, Float[np.ndarray, "M M"]]:
    """Return the kernel and the noise variance that the evidence of the `weighed` rows prefers.

    The `held` rows' prepared tokens follow, and their Gram matrix.
    """
    rows = np.union1d(held, weighed)
    x = taken(tokens, rows)
    kernel = _kernel_for(x, has_names)
    x = in_batches(_prepared, kernel, x, np.arange(len(rows)))
    terms = in_tiles(_terms, kernel, x)
    some, kept = np.searchsorted(rows, weighed), np.searchsorted(rows, held)
    weights, noise = maximise_evidence(
        terms[np.ix_(some, some)], kernel.prior_weights, labelling.take(weighed)
    )
    return kernel.weighted(weights), noise, x[kept], (terms @ weights)[np.ix_(kept, kept)]


def _kernel_for(reference: Any, has_names: bool) -> Any:
    """Return the kernel with a term for each part of the tokens that is to count."""
    kernel: Any
    if isinstance(reference, ImageTokens) and reference.patches is not None:
        kernel = RarePatchKernel(reference)
    else:
        kernel = TokenKernel(reference)
    return text.EmbeddingKernel.of(reference, kernel) if has_names else kernel


def _covariances(
    kernel: Any, tokens: Inputs, held: Int[np.ndarray, " M"], x: Any, gram: Float[np.ndarray, "M M"]
) -> tuple[Float[np.ndarray, "N M"], Float[np.ndarray, " N"]]:
    """Return each example's covariance with the `held` ones, `x`, and its own variance."""
    cross = np.empty((len(tokens), len(held)), np.float32)
    diagonal = np.empty(len(tokens), np.float32)
    cross[held], diagonal[held] = gram, gram.diagonal()
    others = np.setdiff1d(np.arange(len(tokens)), held)
    for first in range(0, len(others), _READ_AT_ONCE):
        rows = others[first : first + _READ_AT_ONCE]
        some = in_batches(_prepared, kernel, tokens, rows)
        cross[rows] = in_tiles(covariance, kernel, some, x)
        diagonal[rows] = in_batches(_diagonal, kernel, some, np.arange(len(rows)))
    return cross, diagonal


def _zero_shot_scores(tokens: Inputs, directions: Any) -> Float[np.ndarray, "N K"]:
    return in_batches(_zero_shot, directions, tokens, np.arange(len(tokens)))


# Functions for `in_batches` and `in_tiles`, which compile each once.


def _prepared(kernel: Any, x: Any) -> Any:
    return kernel.prepared(x)


def _terms(kernel: Any, x: Any, y: Any) -> Float[Array, "N M J"]:
    return kernel.term_covariances(x, y)


def _diagonal(kernel: Any, x: Any) -> Float[Array, " N"]:
    return kernel.diag(x)


def _zero_shot(directions: Array, x: ImageTokens) -> Any:
    return text.zero_shot(text.embedding_of(x), directions)
