"""A GP on a pretrained network's tokens: exact for few examples, and sparse for many."""

from typing import Any

import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from bda_jax._core.checks import require_at_least
from bda_jax._core.groups import stratified_order
from bda_jax.gp.collapsed import CollapsedGP
from bda_jax.heads import support, text
from bda_jax.heads.batches import in_batches, in_tiles
from bda_jax.heads.evidence import maximise_evidence
from bda_jax.heads.exact import exact_fit, solved
from bda_jax.heads.fit import Fit, Inputs, Labelling, Support
from bda_jax.heads.pool import can_guide, self_trained
from bda_jax.heads.sparse import SparseFit, Total, sparse_gp, summed
from bda_jax.kernels import RarePatchKernel, TokenKernel

_FEWEST_EVIDENCE_EXAMPLES, _MOST_EVIDENCE_EXAMPLES = 16, 1000
_SPARSE_RIDGES = 0.01, 0.03, 0.1, 0.3, 1.0
_BATCH_SIZE = 64


class _OnTokens(Fit):
    @property
    def batch_size(self) -> int:
        return _BATCH_SIZE

    @property
    def has_maps(self) -> bool:
        return True

    def support(
        self,
        x: Any,
        classes: Int[np.ndarray, " B"],
        is_absent: Bool[np.ndarray, "B N"],
        shape: tuple[int, int],
    ) -> Support:
        maps = support.support_maps(self, x, classes, is_absent, shape)
        return Support(maps, support.example_weights(self, x, is_absent))


class TokenFit(_OnTokens):
    repeats: Int[np.ndarray, " N"] | None = None

    def twins(self) -> Int[np.ndarray, " N"] | None:
        return self.repeats

    def features(self, x: Any) -> Float[ArrayLike, "N D"]:
        return self.posterior.prior.kernel.class_tokens(x)

    def training_features(self) -> Float[ArrayLike, "N D"]:
        return self.features(support.labelled_posterior(self).inputs)


class SparseTokenFit(_OnTokens, SparseFit):
    def features(self, x: Any) -> Float[ArrayLike, "N D"]:
        return self.posterior.features.kernel.class_tokens(x)


def token_gp(
    tokens: Inputs,
    labels: ArrayLike,
    *,
    groups: ArrayLike | None = None,
    pool: Inputs | None = None,
    class_directions: Float[np.ndarray, "K E"] | None = None,
    rare_patches: bool = False,
    num_classes: int | None = None,
    equal_recall: bool = False,
    num_inducing: int = 2000,
    total: Total = summed,
) -> Fit:
    """A GP on centred one-hot labels, with a `TokenKernel` whose weights raise their evidence.

    Args:
        tokens: [N, L, T, D], as `nets.token_features` gives them.
        groups: Each example's. Held-out predictions leave out a whole group.
        pool: Unlabelled tokens, from which an exact GP's mean learns too, unless its held-out
            predictions are no better than chance.
        class_directions: From embeddings to zero-shot logits, which are an exact GP's prior mean.
            The tokens then come from `text.with_embeddings`.
        rare_patches: As the tokens were made. The kernel is then a `RarePatchKernel`.
        equal_recall: Aim for the same recall in every class, and not for the fewest errors.
        num_inducing: Up to this many examples, the GP is exact. Beyond, it is `sparse_gp`, with
            that many examples as its inducing inputs.
        total: As in `sparse_gp`.
    """
    require_at_least(2, num_inducing=num_inducing)
    labelling = Labelling.of(tokens, labels, groups, num_classes, equal_recall)
    has_pool, order = pool is not None and len(pool) > 0, stratified_order(*labelling[:2])
    is_exact = len(order) <= num_inducing
    if has_pool and not is_exact:
        raise ValueError(f"expected at most {num_inducing} labels beside unlabelled examples")
    some = _evidence_rows(labelling, order)
    rows = np.arange(len(order)) if is_exact else np.union1d(some, order[:_MOST_EVIDENCE_EXAMPLES])
    x, directions = np.asarray(tokens[rows]), class_directions
    kind = RarePatchKernel if rare_patches else TokenKernel
    kernel: Any = (
        kind(x) if directions is None else text.EmbeddingKernel.of(x, directions.shape[1], kind)
    )
    terms, few = in_tiles(_terms, kernel, x), np.searchsorted(rows, some)
    weights, noise = maximise_evidence(
        terms[np.ix_(few, few)], kernel.prior_weights, labelling.take(some)
    )
    kernel = kernel.weighted(weights)
    if not is_exact:
        inducing = np.sort(order[:num_inducing])
        model = CollapsedGP(kernel, tokens[inducing], num_classes=labelling.num_classes)
        fit = sparse_gp(
            model,
            tokens,
            labels,
            groups=groups,
            equal_recall=equal_recall,
            ridges=_SPARSE_RIDGES,
            inducing_rows=inducing,
            total=total,
        )
        return SparseTokenFit(**vars(fit))
    gram = terms @ weights
    fit = _exact_fit(kernel, x, gram, noise, labelling, pool if has_pool else None, directions)
    return TokenFit(**vars(fit))


def _evidence_rows(labelling: Labelling, order: Int[np.ndarray, " N"]) -> Int[np.ndarray, " M"]:
    """One example of each group and label, if those are enough to weigh the terms.

    With an object's further images, the evidence would reward whatever matches those.
    """
    firsts = np.unique(np.array(labelling[:2])[:, order], axis=1, return_index=True)[1]
    rows = order[np.sort(firsts)] if len(firsts) >= _FEWEST_EVIDENCE_EXAMPLES else order
    return np.sort(rows[:_MOST_EVIDENCE_EXAMPLES])


def _terms(kernel: Any, x: Array, y: Array) -> Float[Array, "N M J"]:
    return kernel.term_covariances(x, y)


def _exact_fit(
    kernel: Any,
    x: np.ndarray,
    gram: Float[np.ndarray, "N N"],
    noise: float,
    labelling: Labelling,
    pool: Inputs | None,
    directions: Float[np.ndarray, "K E"] | None,
) -> Fit:
    weight = 0.0
    if directions is not None:
        scores, targets = np.asarray(text.zero_shot(x, directions)), labelling.targets
        precision = solved(gram + noise * np.eye(len(x)), targets).precision
        weight = text.coefficient(scores, targets, precision)
        labelling = labelling._replace(prior_mean=np.float32(weight * scores))
    fit = exact_fit(kernel, x, gram, noise, labelling)
    if pool is not None and can_guide(fit, labelling):
        of_pool = weight and weight * in_batches(_zero_shot, directions, pool, np.arange(len(pool)))
        fit = self_trained(fit, gram, labelling, pool, of_pool)
    if directions is None or not weight:
        return fit
    return fit.replace(posterior=text.WithPriorMean(fit.posterior, directions, np.float32(weight)))


def _zero_shot(directions: Array, x: Array) -> Any:
    return text.zero_shot(x, directions)
