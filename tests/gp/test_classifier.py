import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec

from bda_jax import Batch, Learner, TrainState, algorithms, gp, kernels
from tests.kernels.support import QUICK_COMPILE, assert_close, equations, run, uniform
from tests.marks import slow

KEY = jax.random.key(0)
IMAGES = np.float32(2 * uniform(0, 4, 6, 7, 3) - 1)


def tiny(num_classes=3, **options):
    defaults = {"num_inducing": 6, "patch_shape": 2, "hidden_maps": 2}
    return gp.conv_gp_classifier(num_classes, **defaults | options)


def perturbed_params(classifier, images=IMAGES):
    params, _ = classifier.init(KEY, images)
    noise = np.random.default_rng(0).normal
    return jax.tree.map(lambda a: (np.array(a) + noise(0, 0.1, a.shape)).astype(a.dtype), params)


def loss(classifier, params, keys, images, labels, num_data=100):
    logits, _ = classifier.apply(params, {}, keys, images, None, True)
    log_probs = jax.vmap(lambda f: gp.Softmax().log_prob(f, labels))(logits)
    return classifier.penalty(params) / num_data - log_probs.mean()


@pytest.mark.parametrize(
    "options",
    [{"kernel": "weighted"}, {"depth": 2, "full_covariance": True}, slow({"depth": 3})],
    ids=["weighted", "full-depth-2", "depth-3"],
)
def test_a_few_mostly_black_images_are_fitted_with_one_trace(options):
    images, labels = -np.ones((3, 6, 6, 1), np.float32), np.arange(3)
    images[1, 3, 2:5] = images[2, 2:5, 3] = 1
    classifier = tiny(num_inducing=20, **options)
    params, state = classifier.init(KEY, images)
    for layer in params.layers:
        assert len(np.unique(layer.inducing.patches, axis=0)) == 20
    rates = {"mean": 0.05, "factor": 0.01, "location": 0.02, "other": 0.02}
    optimizer = optax.multi_transform(
        {label: optax.adam(rate) for label, rate in rates.items()}, gp.parameter_labels
    )
    traces = []

    def step(params, optimizer_state, key):
        traces.append(1)
        keys = jax.random.split(key, 3)
        value, gradient = jax.value_and_grad(loss, 1)(
            classifier, params, keys, images, labels, 3000
        )
        updates, optimizer_state = optimizer.update(gradient, optimizer_state)
        return optax.apply_updates(params, updates), optimizer_state, value

    step = jax.jit(step, compiler_options=QUICK_COMPILE)
    optimizer_state = run(optimizer.init, params)
    for key in jax.random.split(KEY, 150):
        params, optimizer_state, value = step(params, optimizer_state, key)
    assert len(traces) == 1
    # The cross-entropy of guessing is 1.1, and of any one wrong image in three over 0.23.
    assert value < 0.15
    assert state == {}


@pytest.mark.parametrize("num_classes", [2, 3, 100])
def test_any_number_of_classes(num_classes):
    classifier = tiny(num_classes, test_samples=8)
    params, keys = perturbed_params(classifier), jax.random.split(KEY, 4)
    logits, _ = run(lambda p: classifier.apply(p, {}, keys, IMAGES, None, False), params)
    assert logits.shape == (8, 4, num_classes)
    assert_close(run(jax.nn.softmax, logits).mean(0).sum(1), np.ones(4), 1e-6)


@pytest.mark.parametrize("options", [{}, slow({"depth": 3}), {"depth": 2, "full_covariance": True}])
def test_a_result_depends_on_its_image_and_key_only(options):
    classifier = tiny(test_samples=4, test_paths=2, **options)
    params, keys = perturbed_params(classifier), jax.random.split(KEY, 4)

    def logits(order):
        return classifier.apply(params, {}, keys[order], IMAGES[order], None, False)[0]

    whole, part = run(lambda: (logits(np.arange(4)), logits(np.array([3, 1]))))
    assert_close(part, whole[:, np.array([3, 1])], 1e-5)


@pytest.mark.slow
def test_sharded_gradients_equal_one_devices(float64, eight_devices):
    classifier = tiny(depth=3)
    images = np.float64(IMAGES)
    params, batch = (
        perturbed_params(classifier, images),
        (jax.random.split(KEY, 4), images, np.eye(4, 3)),
    )

    # One hidden layer of each kind.
    params = gp.DeepGP([params.layers[0].replace(full_covariance=True), *params.layers[1:]])

    def gradients(params, keys, images, labels, mean=lambda x: x):
        to_params, to_images = jax.grad(
            lambda params, images: mean(loss(classifier, params, keys, images, labels)), (0, 1)
        )(params, images)
        return mean(to_params), to_images

    def on_device(*arguments):
        return gradients(*arguments, lambda x: jax.lax.pmean(x, "batch"))

    expected = run(gradients, params, *batch)
    assert expected[0].layers[0].q.mean.dtype == jnp.float64
    assert np.abs(expected[1]).max() > 1e-3
    halves = jax.tree.map(lambda a: a.reshape(2, 2, *a.shape[1:]), batch)
    mapped = jax.pmap(on_device, "batch", in_axes=(None, 0, 0, 0), out_axes=(None, 0))
    to_params, _ = mapped.lower(params, *halves).compile(QUICK_COMPILE)(params, *halves)
    assert_close(to_params, expected[0])
    whole, split = PartitionSpec(), PartitionSpec("batch")
    sharded = jax.shard_map(
        on_device,
        mesh=jax.sharding.Mesh(jax.devices()[:2], ("batch",)),
        in_specs=(whole, split, split, split),
        out_specs=(whole, split),
    )
    assert_close(run(sharded, params, *batch), expected)


def test_the_classifiers_loss_is_the_negative_elbo_per_example():
    classifier, labels = tiny(depth=2), np.array([0, 1, 2, 1])

    def both(params, key):
        bound = gp.elbo(
            params, gp.Softmax(), key, (IMAGES + 1) / 2, labels, num_data=9, num_paths=2
        )
        return loss(classifier, params, jax.random.split(key, 4), IMAGES, labels, 9), -bound / 9

    keys = jax.random.split(KEY, 1000)
    losses, bounds = run(jax.vmap(both, (None, 0)), perturbed_params(classifier), keys)
    np.testing.assert_allclose(np.mean(losses), np.mean(bounds), rtol=0.02)


def test_the_summary_the_labels_and_the_key_paths():
    classifier = tiny(depth=2, location_lengthscale=2.5)
    params, _ = classifier.init(KEY, IMAGES)
    summary, penalty = run(lambda p: (classifier.summary(p), classifier.penalty(p)), params)
    hidden_kl = 6 * 2 * ((0.1**2 - 1) / 2 - np.log(0.1))
    expected = {"kl_layer_1": hidden_kl, "kl_layer_2": 0.0, "location_lengthscale": 2.5}
    assert summary.keys() == expected.keys()
    assert_close((summary, penalty), (expected, hidden_kl), 1e-6)
    # Checkpoints are keyed by these paths.
    labels = jax.tree.leaves_with_path(gp.parameter_labels(params))
    assert {jax.tree_util.keystr(path): label for path, label in labels} == {
        ".layers[0].kernel.base.log_variance": "other",
        ".layers[0].kernel.base.log_lengthscale": "other",
        ".layers[0].inducing.patches": "other",
        ".layers[0].q.mean": "mean",
        ".layers[0].q.log_scale": "other",
        ".layers[0].q.strips[0]": "factor",
        ".layers[1].kernel.base.log_variance": "other",
        ".layers[1].kernel.base.log_lengthscale": "other",
        ".layers[1].kernel.location.log_variance": "other",
        ".layers[1].kernel.location.log_lengthscale": "other",
        ".layers[1].kernel.weights": "other",
        ".layers[1].inducing.patches": "other",
        ".layers[1].inducing.locations": "location",
        ".layers[1].q.mean": "mean",
        ".layers[1].q.log_scale": "other",
        ".layers[1].q.strips[0]": "factor",
    }


def test_the_papers_shallow_gradient_is_small_and_precise_where_it_matters():
    classifier = gp.conv_gp_classifier(10, num_inducing=1000)
    images, labels = np.float32(uniform(0, 128, 28, 28, 1)), np.arange(128) % 10
    params, _ = classifier.init(KEY, images)
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) < 6.5e6
    gradient = jax.jit(jax.grad(lambda *arguments: loss(classifier, *arguments)))
    traced = gradient.trace(params, jax.random.split(KEY, 128), images, labels)
    compiled = traced.lower().compile(QUICK_COMPILE)
    assert compiled.memory_analysis().temp_size_in_bytes < 150e6
    # Only the products with q(u)'s strips, one forwards and two backwards, may round.
    products = [e for e in equations(traced.jaxpr) if e.primitive.name == "dot_general"]
    assert sum(e.params["precision"] is None for e in products) == 3 * len(
        params.layers[0].q.strips
    )
    for platform in ("cuda", "tpu"):
        assert "HIGHEST" in traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depth": 3, "num_inducing": [4, 4]}, r"num_inducing, or 3.*layer 3 has none"),
        ({"depth": 2, "strides": [1, 1, 1]}, r"strides, or 2.*layer 3 takes none"),
        ({"depth": 2, "hidden_maps": [2, 2]}, r"hidden_maps, or 1.*layer 2 takes none"),
        ({"depth": 2, "patch_shape": [3, 5]}, r"layer 2: .*at least \(5, 5\).*given \(4, 5\)"),
        ({"depth": 2, "strides": (2, 1)}, r"ambiguous.*\[2, 1\]"),
        ({"depth": 2, "num_inducing": [4, 0]}, "layer 2: .*num_inducing.*given 0"),
        ({"strides": 0}, "layer 1: .*strides.*given 0"),
        ({"kernel": "rbf"}, "kernel 'tick' or 'weighted', given 'rbf'"),
        ({"depth": 0}, "depth.*at least 1, given 0"),
        ({"num_classes": 1}, "num_classes.*at least 2, given 1"),
        ({"output_scale": -1.0}, "positive output_scale, given -1.0"),
        ({"depth": 2, "test_samples": 5}, "multiple of test_paths, 8, given 5"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(ValueError, match=message):
        tiny(**options).init(KEY, IMAGES)


def test_a_nan_pixel_is_refused_naming_the_image():
    images = IMAGES.copy()
    images[2, 1, 1, 0] = np.nan
    with pytest.raises(ValueError, match="image 2"):
        tiny().init(KEY, images)


def test_blank_images_give_a_usable_start():
    classifier, images = tiny(depth=2), -np.ones((1, 3, 3, 1), np.float32)
    params, _ = classifier.init(KEY, images)
    value = run(lambda p: loss(classifier, p, KEY[None], images, np.zeros(1)), params)
    assert np.isfinite(value)


def test_init_runs_on_shapes_alone_and_under_jit():
    init = tiny(depth=2, padding="SAME").init
    params, _ = init(KEY, IMAGES)
    huge = jax.ShapeDtypeStruct((10**8, *IMAGES.shape[1:]), jnp.float32)
    assert jax.eval_shape(init, KEY, huge)[0].layers[1].q.mean.shape == (6, 3)
    assert_close(run(init, KEY, IMAGES)[0], params, 1e-6)


def test_bfloat16_images_give_float32_parameters():
    init, images = tiny(depth=2).init, IMAGES.astype(jnp.bfloat16)
    params, _ = init(KEY, images)
    assert {leaf.dtype for leaf in jax.tree.leaves(params)} == {np.dtype("float32")}
    assert_close(params, init(KEY, np.float32(images))[0], 0)


def test_a_deep_gps_objective_samples_hidden_layers_with_their_full_covariance():
    batch = Batch.of(IMAGES, np.array([0, 1, 2, 1]))
    marginal, full = tiny(depth=2), tiny(depth=2, full_covariance=True)
    params = perturbed_params(marginal)

    def objective(classifier, params):
        algorithm = algorithms.plain(classifier, optax.sgd(0.1), num_train=4)
        state = TrainState(jnp.zeros((), int), Learner(params, {}, None))
        return run(algorithm.objective, KEY, state, batch)

    bound = objective(full._replace(apply_exact=None), params.with_full_covariance())
    assert_close(objective(marginal, params), bound, 1e-6)
    assert np.abs(objective(marginal._replace(apply_exact=None), params) - bound).max() > 1e-2


def test_a_users_gp_trains_as_a_classifier():
    model = gp.SparseGP(kernels.ArcCosine(), IMAGES, 4)
    algorithm = algorithms.plain(gp.as_classifier(model), optax.adam(0.05), num_train=400)
    batch = Batch.of(IMAGES, np.arange(4))

    def train():
        state, metrics = jax.lax.scan(
            lambda state, _: algorithm.step(KEY, state, batch),
            algorithm.init(KEY, batch),
            length=60,
        )
        return algorithm.predict(KEY, state, batch.images), metrics

    log_probs, _ = run(train)
    assert np.exp(np.diagonal(log_probs)).min() > 0.9


def test_a_users_patch_kernel_is_in_every_layer_with_the_initial_values():
    default, _ = tiny(depth=2).init(KEY, IMAGES)
    params, _ = tiny(depth=2, patch_kernel=kernels.Matern52).init(KEY, IMAGES)
    assert [type(layer.kernel.base) for layer in params.layers] == [kernels.Matern52] * 2
    assert_close(params, default, 0)
