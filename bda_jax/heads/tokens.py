"""A GP on a pretrained network's tokens, for any number of examples."""

from typing import Any

import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from bda_jax.heads import support, text
from bda_jax.heads.batches import Mapped, in_batches, in_tiles, prepared, taken, term_covariances
from bda_jax.heads.evidence import maximise_evidence
from bda_jax.heads.exact import exact_fit, solved
from bda_jax.heads.fit import Fit, Inputs, Labelling, Support
from bda_jax.heads.inducing import held_and_weighed, observations_of
from bda_jax.heads.pool import can_guide, self_trained
from bda_jax.heads.sparse import SparseFit
from bda_jax.kernels import ImageTokens, RarePatchKernel, TokenKernel

_BATCH_SIZE = 64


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
    """Fit a calibrated GP classifier to a backbone's tokens.

    It regresses on centred one-hot labels, with a `TokenKernel` whose weights raise their evidence.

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
    labelling = Labelling.of(tokens, labels, groups, num_classes, equal_recall)
    held, weighed = held_and_weighed(labelling.labels, labelling.groups, num_inducing)
    has_names = class_directions is not None
    kernel, noise, x, gram = _fitted_kernel(tokens, labelling, held, weighed, has_names)

    weight = np.float32(0)
    if class_directions is not None:
        scores = _zero_shot_scores(tokens, class_directions)
        targets = labelling.targets[held]
        precision = solved(gram + noise * np.eye(len(held)), targets).precision
        weight = np.float32(text.coefficient(scores[held], targets, precision))
        labelling = labelling._replace(prior_mean=weight * scores)

    observations = observations_of(labelling.targets, noise, kernel, tokens, held, x, gram)
    fit = exact_fit(kernel, x, gram, observations, labelling)

    if pool is not None and len(pool) > 0 and can_guide(fit, labelling):
        of_pool = weight * _zero_shot_scores(pool, class_directions) if weight else 0.0
        unlabelled = Mapped(prepared, kernel, pool)
        fit = self_trained(fit, gram, observations, labelling, unlabelled, of_pool)
    if class_directions is not None and weight:
        fit = fit.replace(posterior=text.WithPriorMean(fit.posterior, class_directions, weight))
    return TokenFit(**vars(fit), inducing_rows=None if len(held) == len(tokens) else held)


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
    x = in_batches(prepared, kernel, x, np.arange(len(rows)))
    terms = in_tiles(term_covariances, kernel, x)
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


def _zero_shot_scores(tokens: Inputs, directions: Any) -> Float[np.ndarray, "N K"]:
    return in_batches(_zero_shot, directions, tokens, np.arange(len(tokens)))


def _zero_shot(directions: Array, x: ImageTokens) -> Any:
    return text.zero_shot(text.embedding_of(x), directions)
