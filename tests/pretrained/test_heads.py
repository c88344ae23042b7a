"""The kernel on tokens, and the fits on top of a frozen backbone."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale

from bda_jax import Batch, heads, kernels, nets
from bda_jax._core.groups import folds
from bda_jax.gp.link import boosts_of
from bda_jax.heads import text
from tests.pretrained import cases


def examples(count, seed=0, labels=None, strength=2):
    """Only the first layer's patch tokens tell the three classes apart."""
    labels = np.arange(count) % 3 if labels is None else labels
    tokens = np.random.RandomState(seed).randn(count, 2, 5, 6).astype(np.float32)
    tokens[:, 0, 1:] += strength * np.eye(6, dtype=np.float32)[labels, None]
    return tokens, labels


def log_probs(fit, x):
    return np.asarray(jax.jit(lambda fit, x: fit.log_probs(x))(fit, x))


def accuracy(fit, x, y):
    return np.mean(log_probs(fit, x).argmax(1) == y)


def test_the_token_kernel_is_a_sum_of_the_librarys_own():
    x, y = examples(18)[0], examples(3, seed=1)[0]
    weights = np.arange(1.0, 7).reshape(2, 3)
    kernel = kernels.TokenKernel(x).replace(log_weights=jnp.log(weights))

    @jax.jit
    def expected(x, y):
        a, b = ((z - kernel.centre) * kernel.scale for z in (x, y))
        a, b = (z / jnp.linalg.norm(z, axis=3, keepdims=True) for z in (a, b))
        rbf, total = kernels.RBF(), 0
        for layer, (of_class, of_sum, of_tick) in enumerate(weights):
            on_maps = of_sum * kernels.PatchSum(rbf, 1) + of_tick * kernels.TICK(rbf, rbf, 1)
            total += on_maps(*(z[:, layer, 1:].reshape(-1, 2, 2, 6) for z in (a, b)))
            total += of_class * rbf(a[:, layer, 0], b[:, layer, 0])
        return total

    np.testing.assert_allclose(kernel(x, y), expected(x, y), rtol=1e-5)
    np.testing.assert_allclose(kernel.diag(y), np.diag(kernel(y, y)), rtol=1e-5)


@pytest.fixture(scope="module")
def exact():
    return heads.token_gp(*examples(30))


def test_the_evidence_finds_the_informative_tokens(exact):
    weights = exact.posterior.prior.kernel.weights
    assert weights[0, 1:].min() > np.delete(weights, [1, 2]).max()
    assert accuracy(exact, *examples(60, seed=1)) > 0.9


def test_the_exact_fit_has_true_leave_one_out_predictions_and_evidence(exact):
    @jax.jit
    def expected(prior, x, y):
        rest = exact.link.replace(
            factors=boosts_of(np.array([9, 10, 10])) / boosts_of(np.array([10]))
        )
        left_out = rest(*prior.condition(x[1:], y[1:]).predict(x[:1]))
        return left_out, prior.log_marginal_likelihood(x, y)

    left_out, evidence = expected(exact.posterior.prior, *examples(30))
    np.testing.assert_allclose(exact.held_out().log_probs[:1], left_out, atol=1e-2)
    np.testing.assert_allclose(exact.log_evidence, evidence, atol=1e-2)


def test_the_latent_variance_rises_away_from_the_data(exact):
    familiar, latent = examples(30, seed=1)[0], jax.jit(exact.latent)
    near, far = (latent(x)[1] for x in (familiar, familiar + 20 * np.eye(6, dtype="f4")[5]))
    assert 0 < near.max() < far.min()


def test_a_sparse_fit_learns_from_more_than_its_inducing_examples_and_calibrates_on_others(
    monkeypatch,
):
    monkeypatch.setattr(heads.sparse, "_CALIBRATING", 60)
    (x, y), new = examples(300), examples(100, seed=1)
    fit = heads.token_gp(x, y, num_inducing=60)
    assert fit.posterior.weights.shape == (60, 3) and accuracy(fit, *new) > 0.9
    assert np.mean(jax.jit(fit.latent)(new[0])[1] > fit.link.variance_threshold) < 0.1
    some, every = fit.held_out(), fit.all_held_out(x, y, np.arange(300))
    assert (len(some.rows), len(every.rows)) == (60, 300)
    np.testing.assert_allclose(every.log_probs[some.rows], some.log_probs, atol=1e-3)


def test_identical_examples_give_a_finite_gp():
    fit = heads.token_gp(np.ones((4, 2, 5, 6), "f4"), np.arange(4) % 2)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(fit))


def test_the_probe_is_scikit_learns_at_its_penalty():
    tokens, y = examples(30)
    fit = heads.linear_probe(tokens, y, penalties=(1e4, 1.0))
    assert fit.penalty == 1
    x, reference = scale(tokens.reshape(30, -1).astype(float)), LogisticRegression(tol=1e-8)

    def floored(probs):
        return (1 - fit.link.floor) * probs + fit.link.floor / 3

    expected = reference.fit(x, y).predict_proba(x)
    np.testing.assert_allclose(np.exp(log_probs(fit, tokens)), floored(expected), atol=2e-3)
    fold = folds(y, np.arange(30), 5) == 0
    expected = reference.fit(x[~fold], y[~fold]).predict_proba(x[fold])
    np.testing.assert_allclose(np.exp(fit.held_out().log_probs[fold]), floored(expected), atol=5e-3)


@pytest.mark.parametrize(
    "head", [heads.token_gp, heads.linear_probe, partial(heads.token_gp, num_inducing=40)]
)
def test_repeats_of_objects_with_arbitrary_labels_are_not_scored_as_known(head):
    (x, y), groups = examples(30, strength=0), np.arange(30).repeat(3)
    shots = x[groups] + 0.05 * examples(90, seed=1, strength=0)[0]
    wrong = head(shots, y[groups], groups=groups).held_out().log_probs.argmax(1) != y[groups]
    assert wrong.mean() > 0.5


@pytest.mark.parametrize(("equal_recall", "strength"), [(False, 1.6), (True, 0.8)])
def test_a_rare_class_is_learned_by_default_and_at_any_cost_for_equal_recall(
    equal_recall, strength
):
    x, y = examples(63, labels=np.repeat([0, 1, 2], [30, 30, 3]), strength=strength)
    rare = examples(60, seed=1, labels=np.full(60, 2), strength=strength)
    fit = heads.token_gp(x, y, equal_recall=equal_recall)
    unaided = fit.replace(link=fit.link.replace(factors=1.0, offsets=0.0))
    assert accuracy(unaided, *rare) + 0.3 < accuracy(fit, *rare)


@pytest.mark.parametrize("counts", [(200, 200, 200), (570, 30, 30)])
def test_a_pool_removes_errors_whatever_its_frequencies(counts):
    labels = np.repeat([0, 1, 2], counts)
    pool, new = (examples(len(labels), seed, labels, strength=1.5)[0] for seed in (1, 2))
    alone, pooled = (heads.token_gp(*examples(9, strength=1.5), pool=x) for x in (None, pool))
    assert 1 - accuracy(pooled, new, labels) < 0.8 * (1 - accuracy(alone, new, labels))


def test_few_held_out_examples_bound_the_confidence():
    fit = heads.token_gp(*examples(12, strength=20))
    assert 0.8 < np.exp(log_probs(fit, examples(30, seed=1, strength=20)[0])).max() < 13 / 14


def test_one_label_of_each_class_still_classifies():
    x, y = examples(33)
    x += 8 * np.eye(6, dtype="f4")[y, None, None]
    assert accuracy(heads.token_gp(x[:3], y[:3]), x[3:], y[3:]) > 0.9


def test_the_gp_on_features_leaves_a_group_out_as_a_fit_without_it_does():
    features, labels = np.float32(np.random.default_rng(0).normal(size=(9, 4))), np.arange(9) % 3
    fit = heads.feature_gp(features, labels, groups=np.r_[0, 0, 1:8])
    _, variance = fit.posterior.prior.condition(features[2:], labels[2:]).predict(features[:2])
    np.testing.assert_allclose(fit.held_out().variance[:2], variance[:, 0], rtol=1e-4)


def test_tokens_keep_the_images_proportions_and_mean():
    module, variables = nets.load_pretrained(cases.RANDOM["dinov2"], cases.random_arrays("dinov2"))
    images = cases.images()[:, :42]
    tokens = jax.jit(nets.token_features(module, resolution=64))(variables, images)
    class_token, patches = jax.jit(module.apply)(variables, images)[-1]
    assert tokens.shape == (2, 2, 17, 16)
    np.testing.assert_allclose(tokens[:, -1, 0], class_token, atol=1e-5)
    np.testing.assert_allclose(tokens[:, -1, 1:].mean(1), patches.mean((1, 2)), atol=1e-5)


def test_batches_are_numbered_from_their_first_id():
    np.testing.assert_array_equal(Batch.of(*examples(3)[:2], first_id=5).ids, [5, 6, 7])


def test_only_the_token_kernels_weights_have_a_gradient():
    x = examples(3)[0]
    gradient = jax.jit(jax.grad(lambda k: k(x, x).sum()))(kernels.TokenKernel(x))
    assert gradient.log_weights.all() and not (gradient.centre.any() or gradient.scale.any())


@pytest.mark.parametrize("with_pool", [False, True])
def test_telling_class_names_help_one_label_a_class_and_useless_ones_do_no_harm(with_pool):
    (tokens, y), random = examples(153, strength=0), np.random.RandomState(0)
    embeddings = np.float32(random.randn(153, 30) + 3 * np.eye(30)[y])
    x = np.asarray(text.with_embeddings(tokens, embeddings))
    fits = [
        heads.token_gp(
            x[:3], y[:3], class_directions=directions, pool=x[3:63] if with_pool else None
        )
        for directions in np.float32([4 * np.eye(3, 30), np.eye(3, 30, 5), np.zeros((3, 30))])
    ]
    named, useless, none = (accuracy(fit, x[63:], y[63:]) for fit in fits)
    assert named > 0.9 > none and useless > none - 0.05
