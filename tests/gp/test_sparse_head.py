import jax
import numpy as np
import pytest

from bda_jax import gp, heads, kernels
from tests.kernels.support import assert_close, uniform

LABELS = np.arange(22) % 3
IMAGES = uniform(0, 22, 1, 2, 1) + LABELS[:, None, None, None] * np.array([[0.6], [-0.3]])


def collapsed():
    return gp.CollapsedGP(kernels.RBF(1.0, 0.7), IMAGES[:8], num_classes=3)


def test_sums_over_batches_give_the_posterior_of_all_the_data(float64, monkeypatch):
    monkeypatch.setattr(heads.sparse, "_BATCH_SIZE", 8)
    fit = heads.sparse_gp(collapsed(), IMAGES, LABELS, ridges=[0.1])

    @jax.jit
    def expected(model, scale, noise):
        scaled = gp.CollapsedGP(scale * model.kernel, model.inducing, scale * noise, num_classes=3)
        posterior = scaled.condition(IMAGES, LABELS)
        return posterior.predict(IMAGES + 0.1), posterior.log_evidence

    found = jax.jit(fit.latent)(IMAGES + 0.1), fit.log_evidence
    assert_close(found, expected(collapsed(), fit.posterior.scale, fit.posterior.noise_variance))


def test_it_picks_a_ridge_classifies_and_falls_back_to_the_class_frequencies():
    fit = heads.sparse_gp(collapsed(), np.float32(IMAGES), LABELS, ridges=[0.1, 1e4, 1e3])
    _, nlpds, evidences = fit.search
    assert nlpds.argmin() == 0 and fit.log_evidence == evidences[0]
    seen, far = (jax.jit(fit.log_probs)(IMAGES + shift) for shift in (0, 9))
    left_out = fit.held_out().log_probs
    assert np.mean(left_out.argmax(1) == LABELS) > 0.7
    assert left_out[np.arange(22), LABELS].mean() < seen[np.arange(22), LABELS].mean()
    np.testing.assert_allclose(np.exp(far), np.tile([9, 8, 8], (22, 1)) / 25, atol=0.03)


def test_the_examples_that_did_not_calibrate_are_held_out_in_a_further_pass(monkeypatch):
    monkeypatch.setattr(heads.sparse, "_CALIBRATING", 11)
    fit = heads.sparse_gp(collapsed(), np.float32(IMAGES), LABELS, ridges=[0.1])
    some, every = fit.held_out(), fit.all_held_out(np.float32(IMAGES), LABELS, np.arange(22))
    assert (len(some.rows), len(every.rows)) == (11, 22)
    np.testing.assert_allclose(every.log_probs[some.rows], some.log_probs, atol=1e-3)


@pytest.mark.parametrize("is_exact", [True, False])
def test_leaving_a_group_out_is_a_fit_without_it(float64, is_exact):
    model = gp.ExactGP(kernels.RBF(1.0, 0.7), num_classes=3) if is_exact else collapsed()
    groups = np.array([5, 0, 5, 1, 1, 5, *range(6, 22)])

    @jax.jit
    def both(model):
        whole, rest = (model.condition(IMAGES[k], LABELS[k]) for k in (groups >= 0, groups != 5))
        moments = whole.leave_one_out(*() if is_exact else (IMAGES, LABELS), groups=groups)
        return tuple(x[groups == 5] for x in moments), rest.predict(IMAGES[groups == 5])

    assert_close(*both(model))
