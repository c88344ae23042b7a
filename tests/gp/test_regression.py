"""Means, noise for each point, and fits, for exact and collapsed GPs alike."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from bda_jax import gp, kernels
from bda_jax.gp.optimisation import moved_leaves
from bda_jax.gp.starts import started
from tests.kernels.support import assert_close, run, uniform
from tests.marks import slow

# Written in float64 by write_gpflow_regression.py.
GPFLOW = json.loads(Path(__file__).with_name("gpflow_regression.json").read_text())
X, Y, Z, TEST = (np.array(GPFLOW[name]) for name in ("x", "y", "z", "test"))
NOISES = 0.02 + 0.3 * X[:, 0]
KINDS = "exact", "collapsed"


def build(kind, noise=0.2, mean=(2.5, 1.0)):
    kernel = kernels.Matern52(1.7, [0.6, 0.9])
    if kind == "exact":
        return gp.ExactGP(kernel, noise, mean=mean)
    return gp.CollapsedGP(kernel, Z, noise, mean=mean, jitter=0.0)


def results(model, x=X, y=Y, test=TEST):
    objective = model.elbo if isinstance(model, gp.CollapsedGP) else model.log_marginal_likelihood
    mean, covariance = model.condition(x, y).predict_joint(test)
    return {"objective": objective(x, y), "mean": mean, "covariance": covariance}


def arrays(case):
    return {name: np.array(value) for name, value in case.items()}


def linear(x):
    return x @ np.array([[1.0, 0.5], [-2.0, 3.0]])


@pytest.mark.parametrize("kind", KINDS)
def test_means_noise_per_point_and_joint_predictions_equal_gpflows(float64, kind):
    models = {"constant": build(kind), "linear_with_noise_per_point": build(kind, NOISES, linear)}
    for name, model in models.items():
        found, marginals = run(lambda m: (results(m), m.condition(X, Y).predict(TEST)), model)
        expected = arrays(GPFLOW[kind][name])
        assert_close(found, expected, 1e-7)
        assert_close(
            marginals, (expected["mean"], expected["covariance"].diagonal(0, 1, 2).T), 1e-7
        )


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_leaving_a_group_out_equals_refitting_with_a_mean_and_noise_per_point(float64, kind):
    def both(whole, rest):
        data, groups = (X, Y) * (kind == "collapsed"), np.arange(24) // 3
        mean, variance = whole.condition(X, Y).leave_one_out(*data, groups)
        return (mean[:3], variance[:3]), rest.condition(X[3:], Y[3:]).predict(X[:3])

    assert_close(*run(both, build(kind, NOISES, linear), build(kind, NOISES[3:], linear)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_fit_finds_gpflows_optimum(float64, kind):
    """The inputs are moved as far as Unix times are, which float64 can bear."""
    model = build(kind) if kind == "exact" else build(kind).replace(inducing=Z + 1.7e9)
    model = model.fit(X + 1.7e9, Y, tolerance=1e-8)
    assert_close(
        run(results, model, X + 1.7e9, Y, TEST + 1.7e9), arrays(GPFLOW[kind]["fitted"]), 1e-3
    )


@pytest.mark.slow
def test_a_patch_sum_fitted_in_float32_from_the_defaults_finds_gpflows_optimum():
    x, y = np.float32(GPFLOW["images"]), np.float32(GPFLOW["counts"])
    model = gp.ExactGP(kernels.PatchSum(kernels.RBF(), 2)).fit(x, y)
    found, expected = run(results, model, x, y, 1 - x[:3]), arrays(GPFLOW["fitted_patch_sum"])
    assert found["objective"] == pytest.approx(expected["objective"], abs=0.02)
    np.testing.assert_allclose(found["mean"], expected["mean"], atol=0.02 * y.std())


def dots(count=70):
    """Noisy images with 35 to 60 bright pixels."""
    random = np.random.default_rng(0)
    counts = random.integers(35, 61, count)
    is_bright = random.permuted(np.arange(81) < counts[:, None], axis=1).reshape(-1, 9, 9, 1)
    images = np.clip(0.8 * is_bright + random.normal(0.1, 0.1, is_bright.shape), 0, 1)
    return np.round(255 * images).astype(np.float32), np.float32(counts)


@jax.jit
def predicted(model, x, y, test):
    mean, variance = model.condition(x, y).predict(test)
    return mean[:, 0], jnp.sqrt(variance[:, 0] + model.noise_variance)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_fit_to_raw_counts_is_right_and_the_same_in_any_unit(kind):
    pixels, counts = dots()

    def predictions(brightest, factor, offset):
        x, y = pixels * np.float32(brightest / 255), np.float32(factor * counts[:30] + offset)
        model = gp.ExactGP(kernel := kernels.PatchSum(kernels.RBF(), 2))
        if kind == "collapsed":
            corners = np.float32(brightest * (np.indices([2] * 4).reshape(4, -1).T * 0.8 + 0.1))
            model = gp.CollapsedGP(kernel, kernels.InducingPatches(corners))
        model, trace = model.fit(x[:30], y, return_trace=True)
        assert trace.has_converged
        mean, deviation = map(np.float64, predicted(model, x[:30], y, x[30:]))
        return (mean - offset) / factor, deviation / factor

    mean, deviation = plain = predictions(1, 1, 0)
    assert np.sqrt(np.mean((mean - counts[30:]) ** 2)) < 0.45 * counts.std()
    assert np.mean(np.abs(mean - counts[30:]) < 1.96 * deviation) > 0.85
    for unit in (1, 1000, 1e6), (255, 1, 0), (65535, 1e-6, 0):
        np.testing.assert_allclose(predictions(*unit), plain, atol=0.02 * counts.std())


@pytest.mark.slow
def test_bytes_are_classified_after_a_fit_and_warned_of_without_one():
    random, labels = np.random.default_rng(0), np.arange(60) % 2
    x = random.normal(60, 20, (60, 8, 8, 1))
    for image, is_level, at in zip(x, labels, random.integers(1, 7, 60), strict=True):
        (image if is_level else image.swapaxes(0, 1))[at] += 150
    x = x.clip(0, 255).astype(np.uint8)
    model = gp.ExactGP(kernels.PatchSum(kernels.RBF(), 3), num_classes=2)
    for unfitted in gp.ExactGP(kernels.RBF()), gp.CollapsedGP(kernels.RBF(), x[:4]):
        with pytest.warns(UserWarning, match="pixels from 0 to 255"):
            unfitted.condition(x[:20], labels[:20])
    fitted = model.fit(x[:20], labels[:20])
    assert fitted.mean is None
    assert ((predicted(fitted, x[:20], labels[:20], x[20:])[0] < 0) == labels[20:]).all()


SECONDS = 10.0 * np.arange(60)[:, None]


def wave(scale, noise=0.05):
    return np.sin(SECONDS[:, 0] / scale) + np.random.default_rng(0).normal(0, noise, 60)


@pytest.mark.parametrize("dtype", [np.float64, np.int64, np.float32])
def test_unix_times_that_float32_would_merge_are_refused(dtype):
    times = np.hstack([wave(30)[:, None], 1.7e9 + SECONDS]).astype(dtype)
    exact, collapsed = gp.ExactGP(kernels.RBF()), gp.CollapsedGP(kernels.RBF(), times[:3])
    for method in exact.fit, exact.condition, exact.log_marginal_likelihood, collapsed.fit:
        with pytest.raises(ValueError, match=r"steps of 128, and column 1 .*subtract an offset"):
            method(times, wave(30))


def test_lists_are_checked_too_and_integers_never_wrap():
    model = gp.ExactGP(kernels.RBF())
    with pytest.raises(ValueError, match="steps of 128"):
        model.fit((1.7e9 + SECONDS).tolist(), wave(30).tolist())
    with pytest.raises(ValueError, match="finite targets"):
        model.fit([[0.0], [1.0]], [0.0, float("nan")])
    milliseconds = np.int64(1.7e12) + 86_400_000 * np.arange(len(SECONDS))[:, None]
    for method in model.fit, model.condition:
        with pytest.raises(ValueError, match="that int32 can hold"):
            method(milliseconds, wave(30))


@pytest.mark.parametrize(
    ("scale", "noise", "days"),
    [(8, 0.05, False), (30, 0, False), (300, 0, False), (30, 0.05, True)],
)
def test_quick_noiseless_and_dated_series_are_fitted_in_float32(scale, noise, days):
    x, y = (1.7e9 + 8640 * SECONDS if days else SECONDS), wave(scale, noise)
    model = gp.ExactGP(kernels.RBF()).fit(x, y)
    mean, _ = predicted(model, x, y, (x[1:] + x[:-1]) / 2)
    error = np.sqrt(np.mean((mean - np.sin((SECONDS[1:, 0] - 5) / scale)) ** 2))
    assert error < 1.5 * noise + 0.002


def test_a_fit_to_a_series_is_the_same_in_any_unit():
    def predictions(x, y):
        return np.float64(predicted(gp.ExactGP(kernels.RBF()).fit(x, y), x, y, x[1:] * 0.99))

    plain = predictions(SECONDS, wave(30))
    for unit, factor, offset in (1, 1000, 1e6), (1e-6, 1e6, 0), (255, 1e-6, 0):
        mean, deviation = predictions(unit * SECONDS, factor * wave(30) + offset)
        assert_close(np.array([mean - offset, deviation]) / factor, plain, 0.005)


def test_constant_targets_are_predicted():
    y = np.full(60, 0.3)
    mean, deviation = predicted(gp.ExactGP(kernels.RBF()).fit(SECONDS, y), SECONDS, y, SECONDS[1:])
    assert_close((mean, deviation), (y[1:], np.zeros(59)), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [optax.lbfgs(), optax.adam(0.1)], ids=["lbfgs", "adam"])
def test_any_optimiser_reaches_the_same_evidence_and_traces_it(optimizer):
    model, y = gp.ExactGP(kernels.RBF()), 1e4 + 100 * wave(30)
    _, default = model.fit(SECONDS, y, return_trace=True)
    fitted, trace = model.fit(SECONDS, y, optimizer=optimizer, return_trace=True)
    assert trace.has_converged and 5 < trace.steps < 400 and trace.values.shape == (501,)
    evidence = run(gp.ExactGP.log_marginal_likelihood, fitted, SECONDS, y)
    np.testing.assert_allclose([trace.values[-1], default.values[-1]], evidence, atol=0.05)
    assert trace.values[0] == pytest.approx(float(default.values[0]), abs=0.01)
    assert trace.values[0] < evidence - 10


@pytest.mark.slow
def test_steps_is_a_cap_and_a_fit_maps_over_targets():
    def fit(y):
        return gp.ExactGP(kernels.RBF()).fit(SECONDS, y, steps=2, return_trace=True)

    models, trace = jax.vmap(fit)(np.stack([wave(30), 10 * wave(30)]))
    assert (trace.steps == 2).all() and not trace.has_converged.any()
    assert (trace.values[:, -1] > trace.values[:, 0]).all()
    assert np.diff(models.kernel.log_variance) == pytest.approx(np.log(100), abs=0.01)


@pytest.mark.slow
def test_frozen_leaves_and_noise_per_point_stay_under_a_line_search():
    noises = np.linspace(0.001, 0.1, 60)
    model = gp.CollapsedGP(kernels.RBF(), SECONDS[::3], noises)
    optimizer = kernels.freeze(optax.lbfgs(), "inducing", "mean", "log_variance")
    fitted = model.fit(SECONDS, wave(30), optimizer=optimizer)
    assert fitted.mean == 0 and fitted.kernel.variance == 1 and 40 < fitted.kernel.lengthscale < 90
    assert (fitted.inducing == model.inducing).all()
    assert (fitted.noise_variance == model.noise_variance).all()


@pytest.mark.slow
def test_a_mean_that_is_a_pytree_is_trained():
    x, y = SECONDS / 600, 0.1 * wave(8) + 3 * SECONDS[:, 0] / 600
    sloped = jax.tree_util.Partial(lambda slope, x: slope * x[:, 0], jnp.ones(()))
    fitted = gp.ExactGP(kernels.RBF(), mean=sloped).fit(x, y)
    assert fitted.mean.args[0] == pytest.approx(3, abs=0.1)


def test_a_warm_up_from_zero_is_not_taken_for_freezing():
    warm = optax.chain(optax.clip(1.0), kernels.freeze(optax.adam(lambda step: 1e-6 * step), "b"))
    params = {"a": jnp.ones(2), "b": jnp.ones(())}
    assert run(lambda params: moved_leaves(warm, params), params) == {"a": True, "b": False}


def start(kernel, x, variance):
    return started(kernel, jax.tree.map(lambda _: True, kernel), x, 1.0, variance)


class Own(kernels.Kernel):
    def evaluate(self, a, b):
        return jnp.exp(jnp.dot(a, b) / jnp.linalg.norm(a) / jnp.linalg.norm(b))


@pytest.mark.parametrize(
    "make",
    [
        lambda: kernels.Matern32(lengthscale=np.ones(9)) + 0.5 * kernels.Linear() + 1.0,
        slow(lambda: kernels.Polynomial(2) * kernels.ArcCosine() + kernels.White()),
        slow(lambda: kernels.TICK(kernels.RBF() + kernels.Linear(), kernels.Matern32(), 2)),
        slow(lambda: kernels.Mapped(kernels.Homogeneous(kernels.RBF()), uniform(1, 4, 9))),
        slow(lambda: kernels.Invariant(kernels.RBF(), num_samples=2)),
        slow(lambda: Own() * kernels.RBF() + 1.0 * Own()),
    ],
)
def test_a_kernels_start_follows_the_units_of_inputs_and_targets(make):
    x, kernel = np.float32(uniform(0, 12, 3, 3, 1)), make()
    gram = jax.jit(lambda x, variance: start(kernel, x, variance).gram(x))
    plain = gram(x, 1.0)
    assert_close(gram(255 * x, 1e6) / 1e6, plain, 1e-3)
    assert 0.6 < plain.diagonal().mean() - plain.mean() < 1.01


def test_a_start_keeps_what_was_set():
    kernel = kernels.RBF(3.0, active_dims=[0]) + kernels.RBF(lengthscale=2.0)
    first, second = run(start, kernel, np.float32(100 * X), 1e4).terms
    assert first.variance == pytest.approx(3) and second.lengthscale == pytest.approx(2)
    assert first.lengthscale == pytest.approx(100 * np.sqrt(2 * X[:, 0].var()), rel=1e-4)
    assert second.variance > 5000


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda k, x, y: gp.ExactGP(k, [0.1, 0.2]).fit(x, y), "each of 24 examples, given 2"),
        (lambda k, x, y: gp.ExactGP(k, [0.1, 0.0]), "positive noise_variance"),
        (lambda k, x, y: gp.ExactGP(k, mean=np.ones((2, 2))), "a scalar or a vector"),
        (lambda k, x, y: gp.ExactGP(k, mean=[1, 2, 3]).fit(x, y), "each of 2 outputs, given 3"),
        (lambda k, x, y: gp.ExactGP(k, mean=lambda x: x.T).fit(x, y), r"given \(2, 24\)"),
        (lambda k, x, y: gp.ExactGP(k).fit(x, np.where(y > 4, np.nan, y)), "finite targets.*row"),
        (lambda k, x, y: gp.ExactGP(k).fit(x, 1e9 * y), "targets with a standard deviation"),
        (lambda k, x, y: gp.ExactGP(k).fit(1e-14 * x, y), "inputs with a standard deviation"),
        (lambda k, x, y: gp.ExactGP(k).fit(x, np.float64(y) + 1e9), "targets that float32 can"),
        (lambda k, x, y: gp.ExactGP(k).fit(x, y, tolerance=-1), "tolerance of zero or more"),
        (
            lambda k, x, y: gp.CollapsedGP(k, x, mean=1, num_classes=2).condition_softmax(x, y),
            "no mean for a softmax",
        ),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call(kernels.RBF(), np.float32(X), np.float32(Y))
