import jax
import numpy as np
import pytest
import scipy

from bda_jax import heads, metrics
from bda_jax.kernels.token_sums import TokenSumKernel, TokenSums
from bda_jax.metrics.regression import Estimates

RANDOM = np.random.default_rng(0)
OBJECTS = RANDOM.random((120, 16)) < RANDOM.uniform(0, 0.6, (120, 1))
COUNTS = OBJECTS.sum(axis=1)
TOKENS = RANDOM.normal(0, 0.2, (120, 2, 17, 6)).astype(np.float32)
TOKENS[:, 0, 1:, :2] += OBJECTS[..., None]
TRAIN, TEST = slice(40), slice(40, None)
GROUPS = np.arange(40) // 2


@pytest.fixture(scope="module")
def fit():
    return heads.regression_gp(TOKENS[TRAIN], COUNTS[TRAIN], groups=GROUPS)


def predicted(fit, x=TOKENS[TEST]):
    return jax.device_get(jax.jit(heads.RegressionFit.predict)(fit, x))


def test_the_linear_terms_are_sums_over_all_pairs_of_patches():
    sums, x = TokenSums(TOKENS), TOKENS[:5]
    terms = TokenSumKernel(2).term_covariances(sums(x), sums(x)).reshape(5, 5, 2, 3)
    patches = ((x - sums.centre) * sums.scale)[:, :, 1:]
    pairs = np.einsum("nlpd,mlqd->nmlpq", patches, patches) / 6
    np.testing.assert_allclose(terms[..., 1], pairs.mean(axis=(3, 4)), atol=1e-5)
    cells = np.indices((4, 4)).reshape(2, -1).T
    location = np.exp(-scipy.spatial.distance.cdist(cells, cells, "sqeuclidean") / 2)
    tick = (pairs * location).mean(axis=(3, 4))
    assert np.abs(terms[..., 2] - tick).max() < 0.05 * tick.max()


def test_a_count_is_learned_and_its_map_shows_the_objects(fit):
    value, maps = predicted(fit).value, fit.maps(TOKENS[TEST])
    assert metrics.regression_scores(value, COUNTS[TEST])["r2"] > 0.9  # The noise allows 0.97.
    np.testing.assert_allclose(maps.sum(axis=(1, 2)), value, atol=1e-3)
    assert np.abs(maps.reshape(-1, 16) - OBJECTS[TEST]).mean() < 0.15


def test_held_out_estimates_and_maps_are_those_of_a_gp_without_the_group(fit):
    prior, x = fit.posterior.prior, fit.posterior.inputs
    covariance = np.float64(prior.kernel(x, x)) + float(prior.noise_variance) * np.eye(40)
    np.testing.assert_allclose(
        prior.kernel.diag(x) + prior.noise_variance, covariance.diagonal(), 1e-5
    )
    centre, spread = COUNTS[TRAIN].mean(), COUNTS[TRAIN].std()
    density = scipy.stats.multivariate_normal(np.full(40, centre), spread**2 * covariance)
    assert fit.log_evidence == pytest.approx(density.logpdf(COUNTS[TRAIN]), abs=0.01)
    weights = np.linalg.solve(covariance[2:, 2:], covariance[2:, :2])
    value = centre + (COUNTS[2:40] - centre) @ weights
    variance = np.diag(covariance[:2, :2] - covariance[:2, 2:] @ weights)
    held_out = fit.held_out_estimates()
    np.testing.assert_allclose(held_out.value[:2], value, atol=2e-3)
    np.testing.assert_allclose(held_out.deviation[:2], spread * variance**0.5, 1e-3)
    support = fit.support(TOKENS[:2], np.zeros(2, int), np.tile(GROUPS == 0, (2, 1)), (9, 9))
    np.testing.assert_allclose(support.maps.sum(axis=(1, 2)), value, atol=2e-3)
    np.testing.assert_allclose(support.weights[:, 2:], weights.T, atol=1e-3)


def test_the_targets_unit_does_not_matter(fit):
    other = heads.regression_gp(TOKENS[TRAIN], 1e6 - 1000 * COUNTS[TRAIN], groups=GROUPS)
    ours, theirs = predicted(fit), predicted(other)
    np.testing.assert_allclose((1e6 - theirs.value) / 1000, ours.value, atol=2e-3)
    np.testing.assert_allclose(theirs.deviation / 1000, ours.deviation, 1e-3)


def test_it_extrapolates_and_is_less_sure_there(fit):
    full = TOKENS[TEST].copy()
    full[:, 0, 1:, :2] += ~OBJECTS[TEST, :, None]
    assert COUNTS[TRAIN].max() < 14 < predicted(fit, full).value.mean() < 17
    assert predicted(fit, full).deviation.mean() > 1.1 * predicted(fit).deviation.mean()


def test_examples_that_it_does_not_hold_still_inform_it():
    noisy = COUNTS + np.random.default_rng(1).normal(0, 1.5, 120)
    every = heads.regression_gp(TOKENS[:100], noisy[:100], num_inducing=20)
    few = heads.regression_gp(TOKENS[every.held_rows], noisy[every.held_rows])
    assert len(every.posterior.inputs) == 20 and len(every.held_out_estimates().value) == 100
    errors = [np.abs(predicted(x).value - COUNTS[TEST])[60:].mean() for x in (every, few)]
    assert errors[0] < errors[1]


@pytest.mark.parametrize(
    ("targets", "cause"),
    [
        ([1, 2], "a number for each of 3"),
        (["1", "2", "3"], "a number for each of 3"),
        ([1, np.nan, 2], "finite"),
        ([2, 2, 2], "two different"),
    ],
)
def test_bad_targets_are_refused(targets, cause):
    with pytest.raises(ValueError, match=cause):
        heads.regression_gp(TOKENS[:3], np.array(targets))


def test_scores_and_intervals_have_their_definitions():
    scores = metrics.regression_scores(np.array([1.0, 2, 6]), np.array([0.0, 2, 4]))
    assert scores == pytest.approx({"mae": 1, "rmse": (5 / 3) ** 0.5, "r2": 1 - 5 / 8})
    assert metrics.regression_scores(np.zeros(2), np.ones(2))["r2"] is None
    estimates, residuals = Estimates(np.array([0.0, 10]), np.array([1.0, 2])), -np.arange(1.0, 20)
    assert metrics.prediction_intervals(estimates, residuals).tolist() == [[-18, 18], [-26, 46]]
    in_few_groups = metrics.prediction_intervals(estimates, residuals, groups=np.arange(19) % 8)
    assert np.isinf(in_few_groups).all()
