"""JAX functions as ONNX graphs, run by ONNX Runtime."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from jax import lax
from jax.scipy.linalg import solve_triangular
from onnxruntime.quantization import quantize_dynamic

from bda_jax import nets
from bda_jax.kernels.distances import squared_distances
from launch.runtime.console import UserError
from launch.shipping import onnx_file

RANDOM = np.random.RandomState(0)
IMAGES = RANDOM.randint(256, size=(7, 6, 5, 3)).astype(np.uint8)
LOWER = np.float32(np.tril(RANDOM.rand(5, 5)) + np.eye(5))
BANK = RANDOM.rand(40, 90).astype(np.float16).astype(np.float32)


def of_each(function):
    return lambda images: {"probabilities": jax.vmap(function)(images / np.float32(255))}


def written(function):
    return onnx_file.translated(of_each(function), IMAGES.shape[1:], {})


def results(model, images):
    """Of a valid graph without subgraphs, which also takes one image, and none."""
    onnx.checker.check_model(model, full_check=True)
    assert not any(x.HasField("g") for node in model.graph.node for x in node.attribute)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    found = session.run(None, {"images": images})
    for count in 0, 1:
        for some, whole in zip(session.run(None, {"images": images[:count]}), found, strict=True):
            np.testing.assert_allclose(some, whole[:count], rtol=1e-3, atol=1e-4, strict=True)
    return found


def nested_loops(x):
    def step(total, row):
        return total / 2 + lax.map(lambda pixel: pixel * row.sum() + x.max(), row), row.min()

    total, least = lax.scan(step, jnp.ones((5, 3)), x)
    return lax.fori_loop(0, 3, lambda at, y: y + x[at + 1] * least[at], total)


def against_tokens(x):
    def covariances(tokens):
        tokens = tokens / jnp.linalg.norm(tokens, axis=1, keepdims=True)
        return jnp.append(tokens @ x.ravel(), tokens[0, :2])

    return covariances


OPERATIONS = {
    "elementwise": lambda x: nn.gelu(x, False) + nn.elu(x - 0.5) * nn.silu(x) ** 3 + jnp.tanh(x),
    "logic": lambda x: jnp.where((x < 0.3) | (x >= 0.6) & (x != 1), jnp.floor(9 * x), jnp.cos(x)),
    "integers": lambda x: jnp.stack(divmod((x * 254.9).astype(int) - 100, 7)) + x % 0.31,
    "layout": lambda x: jnp.stack(jnp.split(x[::-1, ::-1], 2), -1)[1:, ::2].T,
    "copies": lambda x: sum(jnp.unstack(jnp.tile(x, (2, 1, 2)), axis=1)),
    "padding": lambda x: lax.pad(x, np.float32(2), [(1, -2, 0), (0, 3, 0), (0, 0, 0)]),
    "product": lambda x: jnp.einsum("hwc,vhc->wcv", x, x[:4, None, 0] * x[None, :, 1]),
    "left solve": lambda x: solve_triangular(LOWER, x[0], lower=True, trans=1),
    "right solve": lambda x: lax.linalg.triangular_solve(LOWER, x[..., 0], lower=True),
    "pools": lambda x: nn.max_pool(-x, (3, 3), (2, 2), "SAME") + nn.avg_pool(x, (2, 1), (2, 2)),
    "best": lambda x: x.reshape(30, 3)[lax.top_k(x.sum(2).ravel() + BANK[0, :30], 4)[1]],
    "along": lambda x: jnp.take_along_axis(x, x.argmax(1)[:, None], 1) + x.argmin(),
    "clipped": lambda x: x.at[(9 * x[0, :, 0]).astype(int), 1:3].get(mode="clip"),
    "scatter": lambda x: x.at[np.array([0, 2, 0]), 1:3].add(x[:3, :2]).at[4].set(x[1]),
    "loops": nested_loops,
    "backward loop": lambda x: lax.scan(lambda a, b: (a * b + 1, a), x[0], x, reverse=True)[1],
    "loop over tokens": lambda x: lax.map(against_tokens(x), BANK.reshape(2, 20, 90)),
    "constant": lambda x: LOWER,
    "joined to a constant": lambda x: jnp.concatenate([LOWER, x[..., 0], x[:0, :, 1]]),
    "scalars": lambda x: jnp.stack([x.sum(), x[1, 2, 0] * x.max(), 3.0]) + x[:1, :1].min(0),
    "stack of weights": lambda x: x.T @ BANK[:18, :4].reshape(3, 6, 4),
    "rows of a constant": lambda x: jnp.asarray(LOWER)[x[:, :, 0].argmax(1)],
    "several maps": lambda x: lax.conv(
        x.T[:, None], BANK[:2, :4].reshape(2, 1, 2, 2), (1, 2), "SAME"
    ),
    "short distances": lambda x: squared_distances(x[0], LOWER[:, :3]),
    "long distances": lambda x: squared_distances(x.reshape(3, 30), BANK[:, :30]),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_gives_jaxs_result(name):
    (found,) = results(written(OPERATIONS[name]), IMAGES)
    expected = of_each(OPERATIONS[name])(IMAGES)["probabilities"]
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "module",
    [
        nets.SmallCNN(3),
        nets.FastCNN(3, width=16),
        nets.ResNet18(3, width=4),
        nets.ResNetpa(3, width=4, num_blocks=1),
        nets.WideResNet(3, depth=10, widen_factor=1),
    ],
    ids=lambda module: type(module).__name__,
)
def test_a_network_has_plain_convolutions_and_jaxs_results(module):
    random, images = np.random.RandomState(0), IMAGES.repeat(3, 1).repeat(3, 2)
    shapes = jax.eval_shape(module.init, jax.random.key(0), np.float32(images))
    weights = jax.tree.map(lambda x: np.float32(random.normal(0, 0.3, x.shape)), shapes)
    weights["batch_stats"] = jax.tree.map(np.exp, weights.get("batch_stats", {}))
    apply = jax.jit(lambda images: {"probabilities": module.apply(weights, images / 255)})
    model = onnx_file.translated(apply, images.shape[1:], {})
    (found,) = results(model, images)
    np.testing.assert_allclose(found, apply(images)["probabilities"], rtol=1e-3, atol=1e-5)
    assert found.std(axis=0).min() > 1e-4
    stored = {weights.name for weights in model.graph.initializer}
    filters = {node.input[1] for node in model.graph.node if node.op_type == "Conv"}
    assert filters and filters <= stored


def test_weights_are_stored_once():
    model = written(lambda x: BANK @ x.ravel() + jnp.sin(BANK.copy() @ jnp.exp(x).ravel()))
    assert BANK.nbytes < model.ByteSize() < 1.5 * BANK.nbytes


def test_tokens_stay_in_16_bits():
    tokens = np.tile(BANK, (2, 10, 1)) * np.float32([1, 2])[:, None, None]
    model = written(lambda x: lax.map(against_tokens(x), tokens))
    assert tokens.nbytes / 2 < model.ByteSize() < 0.6 * tokens.nbytes


def test_a_distance_takes_a_few_nodes_whatever_its_length():
    def distances(images):
        return {"novelty": squared_distances(images.reshape(-1, 90) / np.float32(255), BANK)}

    model = onnx_file.translated(distances, IMAGES.shape[1:], {})
    assert len(model.graph.node) < 30
    np.testing.assert_allclose(results(model, IMAGES)[0], distances(IMAGES)["novelty"], rtol=1e-5)


def test_a_quantiser_shrinks_a_layers_weights_and_spares_a_gps_solve(tmp_path):
    weights = np.tile(BANK.T, (1, 25))
    layer = written(lambda x: x.ravel() @ weights)
    quantize_dynamic(layer, tmp_path / "layer.onnx")
    assert (tmp_path / "layer.onnx").stat().st_size < 0.3 * weights.nbytes
    quantize_dynamic(written(OPERATIONS["left solve"]), tmp_path / "solve.onnx")
    (found,) = results(onnx.load(tmp_path / "solve.onnx"), IMAGES)
    expected = of_each(OPERATIONS["left solve"])(IMAGES)["probabilities"]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_bfloat16_is_rounded_as_jax_rounds_it():
    def layer(x):
        factors = (a.astype(jnp.bfloat16) for a in (x.ravel(), BANK.T))
        return jnp.matmul(*factors, preferred_element_type=np.float32)

    (found,) = results(written(layer), IMAGES)
    np.testing.assert_allclose(found, of_each(layer)(IMAGES)["probabilities"], atol=1e-4)
    assert np.abs(found - IMAGES.reshape(7, -1) / 255 @ BANK.T).max() > 1e-2


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (jnp.sort, "the operation sort"),
        (lambda x: (9 * x).astype(int) & 3, "an operation on bits"),
        (lambda x: x + jax.random.normal(jax.random.key(0), x.shape), "sampled"),
        (lambda x: lax.map(lambda key: jax.random.bits(jax.random.key(key)), np.arange(2)), "samp"),
    ],
)
def test_what_cannot_be_translated_is_refused(function, cause):
    with pytest.raises(UserError, match=f"cannot be written as ONNX.*{cause}.*jax.export"):
        written(function)
