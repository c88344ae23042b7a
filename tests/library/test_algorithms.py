import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from bda_jax import Batch, Classifier, Generator, algorithms, augmentations, gp, kernels, nets
from bda_jax._core import losses
from tests import tiny
from tests.marks import slow

KEY = jax.random.key(0)


def shifting_generator(record=lambda labels: None):
    """Real images plus a learned offset: no noise, so a step can be worked out by hand."""

    def apply(params, state, keys, labels, real):
        record(labels)
        return real.images + params, jax.nn.one_hot(real.labels, 3), jnp.sum(params**2), state

    return Generator(lambda key, real: (jnp.full(tiny.SHAPE, 0.1), {}), apply)


def part_of_step(algorithm, part):
    """`(state, batch) -> part(new_state, metrics)`. What that does not need is never compiled."""
    return jax.jit(lambda state, batch: part(*algorithm.step(KEY, state, batch)))


def small_gp():
    return gp.as_classifier(lambda key, images: gp.SparseGP(kernels.RBF(4.0), images[:3], 3))


def sgd_step(loss, params):
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, jax.grad(loss)(params))


@pytest.mark.parametrize(
    ("ratio", "weight", "authenticity", "gain"), [(1, 0.5, 1, 1), (4, 0.8, 1, 1), (9, 0.3, 0.4, 2)]
)
def test_a_gmcem_step_follows_the_equations(float64, ratio, weight, authenticity, gain):
    classify, authenticate = tiny.Net(3, False), tiny.Net(1, False)
    algorithm = tiny.algorithm(
        "gmcem",
        classifier=nets.as_classifier(classify, l2_penalty=0.5),
        generator=shifting_generator(),
        authenticator=nets.as_authenticator(authenticate),
        synthetic_ratio=ratio,
        synthetic_weight=weight,
        authenticity_weight=authenticity,
        penalty_weight=1 / gain,
        augmentation=None if gain == 1 else lambda keys, samples: gain * samples.images,
    )
    batch = tiny.batch(6)
    state = tiny.widened(algorithm.init(KEY, batch))
    samples = batch.images + state.generator.params

    def nll(params, images):
        probs = jax.nn.softmax(classify.apply({"params": params}, images))
        return -jnp.log(probs[jnp.arange(6), batch.labels]).mean()

    def p_real(params, images):
        return jax.nn.sigmoid(authenticate.apply({"params": params}, images))

    @jax.jit
    def by_hand():
        classifier = sgd_step(
            lambda p: (
                (1 - weight) * nll(p, batch.images)
                + weight * nll(p, gain * samples)
                + 0.5
                / gain
                * sum(jnp.sum(layer["kernel"] ** 2) for layer in p.values())
                / tiny.NUM_TRAIN
            ),
            state.classifier.params,
        )
        authenticator = sgd_step(
            lambda p: (
                -jnp.log(p_real(p, batch.images)).mean() - jnp.log(1 - p_real(p, samples)).mean()
            ),
            state.authenticator.params,
        )
        generator = sgd_step(
            lambda offset: (
                nll(classifier, batch.images + offset)
                - authenticity * jnp.log(p_real(authenticator, batch.images + offset)).mean()
                + jnp.sum(offset**2)
            ),
            state.generator.params,
        )
        return classifier, generator, authenticator

    new, _ = jax.jit(algorithm.step)(KEY, state, batch)
    tiny.assert_close(tuple(learner.params for learner in new[1:]), by_hand(), 1e-12)


def test_an_acgan_step_follows_the_equations(float64):
    network, sgd, batch = tiny.Net(4, False), optax.sgd(0.1), tiny.batch(6)
    algorithm = algorithms.acgan(
        nets.as_classifier(network),
        shifting_generator(),
        num_train=6,
        num_classes=3,
        discriminator_optimizer=sgd,
        generator_optimizer=sgd,
    )
    state = tiny.widened(algorithm.init(KEY, batch))

    def nll(params, images, is_real):
        outputs = network.apply({"params": params}, images)
        p_class = jax.nn.softmax(outputs[:, :3])[jnp.arange(6), batch.labels]
        p_real = jax.nn.sigmoid(outputs[:, 3])
        return -jnp.log(p_class * (p_real if is_real else 1 - p_real)).mean()

    @jax.jit
    def by_hand():
        samples = batch.images + state.generator.params
        shared = sgd_step(
            lambda p: (nll(p, batch.images, True) + nll(p, samples, False)) / 2,
            state.classifier.params,
        )
        return shared, sgd_step(
            lambda offset: nll(shared, batch.images + offset, True) + jnp.sum(offset**2),
            state.generator.params,
        )

    new, _ = jax.jit(algorithm.step)(KEY, state, batch)
    tiny.assert_close((new.classifier.params, new.generator.params), by_hand(), 1e-12)


def test_a_generator_with_its_own_loss_needs_no_authenticator():
    generator = shifting_generator()._replace(
        loss=lambda offset, state, keys, real: jnp.square(real.images - offset).sum((1, 2, 3))
    )
    algorithm = algorithms.gmcem(
        tiny.classifier(), generator, num_train=6, num_classes=3, generator_optimizer=optax.sgd(0.5)
    )
    batch = tiny.batch(6)
    state, metrics = jax.jit(algorithm.step)(KEY, algorithm.init(KEY, batch), batch)
    np.testing.assert_allclose(state.generator.params, batch.images.mean(axis=0), atol=1e-6)
    assert "authenticator_loss" not in metrics


@pytest.mark.parametrize("method", ["plain", "gmcem", slow("acgan")])
def test_every_algorithm_learns_the_labels_that_an_augmentation_gives(method):
    def rotate_labels(keys, batch, label_probs, step, axis_name):
        return augmentations.Augmented(batch.images, jnp.roll(label_probs, 1, axis=1))

    options = {"generator": shifting_generator()} if method == "gmcem" else {}
    name, batch = "synthetic_loss" if options else "real_loss", tiny.batch(6)

    def loss(batch, **more):
        algorithm = tiny.algorithm(method, **options, **more)
        step = part_of_step(algorithm, lambda _, metrics: metrics[name])
        return float(step(algorithm.init(KEY, batch), batch))

    relabelled = loss(batch, augmentation=augmentations.LabelAugmentation(rotate_labels))
    assert relabelled == pytest.approx(loss(batch._replace(labels=(batch.labels + 1) % 3)), 1e-5)


@pytest.mark.parametrize("method", ["plain", "gmcem", slow("acgan")])
def test_an_unlabelled_image_counts_as_padding(method):
    algorithm, batch = tiny.algorithm(method), tiny.batch(6)
    state, step, known = algorithm.init(KEY, batch), jax.jit(algorithm.step), jnp.arange(6) < 4
    unlabelled = batch._replace(labels=jnp.where(known, batch.labels, -1))
    tiny.assert_close(step(KEY, state, unlabelled), step(KEY, state, batch._replace(mask=known)), 0)


def test_the_objective_is_trainings_unless_there_are_batch_statistics():
    def objective(**declared):
        classifier = Classifier(
            lambda key, images: (jnp.zeros(()), {}),
            lambda params, state, keys, images, mask, train: (
                jnp.zeros((1, len(images), 3 if train else 5)),
                state,
            ),
            lambda params: params,
            **declared,
        )
        algorithm, batch = algorithms.plain(classifier, optax.sgd(1), num_train=1), tiny.batch(1)
        return float(jnp.exp(algorithm.objective(KEY, algorithm.init(KEY, batch), batch)[0]))

    assert [objective(has_batch_statistics=False), objective()] == pytest.approx([3, 5])


def test_samples_are_drawn_once_with_the_given_frequencies():
    drawn = []
    algorithm = tiny.algorithm(
        "gmcem",
        generator=shifting_generator(lambda labels: jax.debug.callback(drawn.append, labels)),
        synthetic_ratio=9,
        class_frequencies=np.array([0.8, 0.2, 0.0]),
    )
    batch = tiny.batch(100)
    part_of_step(algorithm, lambda *_: None)(algorithm.init(KEY, batch), batch)
    jax.effects_barrier()
    (labels,) = drawn
    assert labels.shape == (900,)
    np.testing.assert_allclose(np.bincount(labels, minlength=3) / 900, [0.8, 0.2, 0], atol=0.05)


@pytest.mark.parametrize("method", ["plain", slow("pmda"), "gmcem", "acgan"])
def test_a_step_traces_once_and_moves_every_parameter(method):
    algorithm, batch, traces = tiny.algorithm(method), tiny.batch(6), []

    @jax.jit
    def step(state):
        traces.append(None)
        return algorithm.step(KEY, state, batch)[0]

    first = algorithm.init(KEY, batch)
    last = step(step(step(first)))
    assert (len(traces), last.step) == (1, 3)
    for (path, before), after in zip(
        jax.tree.leaves_with_path(first), jax.tree.leaves(last), strict=True
    ):
        # Batch normalisation cancels the bias before it.
        if "['Dense_0']['bias']" not in jax.tree_util.keystr(path):
            assert not np.array_equal(before, after), path
    log_probs = jax.jit(algorithm.predict)(KEY, last, batch.images)
    assert log_probs.shape == (6, 3)
    np.testing.assert_allclose(np.exp(log_probs).sum(axis=1), 1, rtol=1e-5)


def test_weight_zero_with_real_statistics_is_plain_training(float64):
    def learned(state, metrics):
        return {"step": state.step, "classifier": state.classifier}

    batch, learners = tiny.batch(6), []
    for algorithm in (
        tiny.algorithm("plain"),
        tiny.algorithm("gmcem", synthetic_weight=0.0, real_statistics=True),
    ):
        state, step = tiny.widened(algorithm.init(KEY, batch)), part_of_step(algorithm, learned)
        for _ in range(3):
            state = state._replace(**step(state, batch))
        learners.append(state.classifier)
    tiny.assert_close(*learners, 1e-12)


def test_the_generators_update_changes_no_other_model():
    """Batch statistics move once in a step, although the generator's update runs both again."""

    def counting(model):
        def apply(params, state, *inputs):
            logits, inner = model.apply(params, state[0], *inputs)
            return logits, (inner, state[1] + 1)

        def init(*inputs):
            params, state = model.init(*inputs)
            return params, (state, 0)

        return model._replace(init=init, apply=apply)

    algorithm = tiny.algorithm(
        "gmcem",
        classifier=counting(tiny.classifier()),
        authenticator=counting(nets.as_authenticator(tiny.Net(1))),
    )
    batch = tiny.batch(6)
    counts = part_of_step(
        algorithm, lambda state, _: (state.classifier.state[1], state.authenticator.state[1])
    )
    assert counts(algorithm.init(KEY, batch), batch) == (1, 1)


def test_the_weight_follows_its_schedule_and_noise_follows_the_step():
    algorithm = tiny.algorithm("gmcem", synthetic_weight=optax.linear_schedule(0, 0.3, 10))
    step = part_of_step(algorithm, lambda _, got: (got["synthetic_weight"], got["synthetic_loss"]))
    batch = tiny.batch(6)
    state = algorithm.init(KEY, batch)
    early, late = (step(state._replace(step=jnp.int32(n)), batch) for n in (5, 20))
    assert (early[0], late[0]) == pytest.approx((0.15, 0.3))
    assert early[1] != late[1]


def test_samples_are_no_further_observations_for_a_gp(float64):
    """However many samples there are, the KL keeps its weight of 1 / N beside a mean loss."""
    model = small_gp()
    algorithm = tiny.algorithm(
        "gmcem", classifier=model, generator=shifting_generator(), synthetic_ratio=9
    )
    batch, step = tiny.batch(6), jax.jit(algorithm.step)
    state, _ = step(KEY, tiny.widened(algorithm.init(KEY, batch)), batch)
    _, metrics = step(KEY, state, batch)
    kl = model.penalty(state.classifier.params)
    assert kl > 1e-4
    mean_loss = (metrics["real_loss"] + metrics["synthetic_loss"]) / 2
    assert metrics["classifier_loss"] - mean_loss == pytest.approx(float(kl) / tiny.NUM_TRAIN)


def test_the_generators_gradient_passes_through_a_gp():
    model = gp.conv_gp_classifier(3, num_inducing=5, patch_shape=2)
    indifferent = nets.as_authenticator(tiny.Net(1))._replace(
        apply=lambda params, state, keys, *_: (jnp.zeros(len(keys)), state)
    )
    generator = nets.as_generator(tiny.Painter(regularised=False), 3, noise_size=4)
    models = {"classifier": model, "generator": generator, "authenticator": indifferent}
    algorithm, batch = tiny.algorithm("gmcem", **models), tiny.batch(6)
    before = jax.jit(algorithm.init)(KEY, batch)
    after = part_of_step(algorithm, lambda state, _: state.generator.params)(before, batch)
    change = optax.tree.sub(after, before.generator.params)
    assert 1e-4 < optax.tree.norm(change) < np.inf


def test_raw_keys_give_what_typed_keys_do():
    algorithm, batch = algorithms.plain(small_gp(), optax.sgd(0.1), num_train=9), tiny.batch(3)
    state = algorithm.init(KEY, batch)

    @jax.jit
    def outputs(key):
        return algorithm.step(key, state, batch)[1], algorithm.predict(key, state, batch.images)

    tiny.assert_close(outputs(jax.random.key_data(KEY)), outputs(KEY), 1e-6)


def test_a_sample_does_not_depend_on_its_batch():
    algorithm, batch = tiny.algorithm("gmcem"), tiny.batch(6)
    state = algorithm.init(KEY, batch)
    together, _ = jax.jit(algorithm.sample)(KEY, state, batch)
    alone, _ = jax.jit(algorithm.sample)(KEY, state, jax.tree.map(lambda rows: rows[4:5], batch))
    np.testing.assert_allclose(alone, together[4:5], atol=1e-6)


def test_the_objective_sums_to_cross_entropy_plus_penalty():
    algorithm, batch = tiny.algorithm("plain"), tiny.batch(tiny.NUM_TRAIN)
    state = algorithm.init(KEY, batch)
    log_probs = algorithm.predict(KEY, state, batch.images)
    expected = -log_probs[np.arange(50), batch.labels].sum()
    expected += tiny.classifier().penalty(state.classifier.params)
    assert algorithm.objective(KEY, state, batch).sum() == pytest.approx(float(expected), 1e-5)


def test_a_label_that_is_no_class_or_byte_pixels_do_not_pass_unnoticed():
    per_image = losses.cross_entropy(jnp.zeros((1, 3, 2)), jnp.array([1, 2, -1]))
    np.testing.assert_allclose(per_image, [np.log(2), np.nan, np.nan], rtol=1e-6)
    with pytest.raises(ValueError, match="given uint8"):
        Batch.of(np.zeros((1, 2, 2, 1), np.uint8), [0])


def test_gradients_are_right_at_extreme_logits():
    logits = jnp.array([-100.0, 100.0])
    for loss, expected in (losses.real_nll, [-1, 0]), (losses.synthetic_nll, [0, 1]):
        np.testing.assert_allclose(jax.vmap(jax.grad(loss))(logits), expected, atol=1e-6)
    gradient = jax.grad(lambda x: losses.cross_entropy(x[None, None], jnp.array([0]))[0])(logits)
    np.testing.assert_allclose(gradient, [-1, 1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"synthetic_ratio": 0}, "synthetic_ratio"),
        ({"synthetic_ratio": 2.0}, "synthetic_ratio to be an integer"),
        ({"synthetic_weight": 2}, "synthetic_weight"),
        ({"estimator": "score_function"}, "needs a log_prob"),
        ({"class_frequencies": np.ones(4)}, r"\(3,\), given \(4,\)"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        tiny.algorithm("gmcem", **options)


def test_a_discriminator_without_the_extra_output_is_refused():
    sgd, batch = optax.sgd(0.1), tiny.batch(6)
    algorithm = algorithms.acgan(
        tiny.classifier(),
        tiny.generator(),
        num_train=6,
        num_classes=3,
        discriminator_optimizer=sgd,
        generator_optimizer=sgd,
    )
    with pytest.raises(ValueError, match="4 outputs"):
        jax.eval_shape(algorithm.step, KEY, algorithm.init(KEY, batch), batch)


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("bda_jax.algorithms", ["bda_jax.nets", "bda_jax.gp", "bda_jax.kernels"]),
        ("bda_jax.kernels", ["launch", "orbax", "tensorflow", "tensorflow_datasets", "matplotlib"]),
    ],
)
def test_imports_run_one_way(module, unwanted):
    code = f"import sys, {module}; print([m for m in {unwanted} if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
