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

from bda_jax import nets
from launch.runtime.console import UserError
from launch.shipping import onnx_file, translation

RANDOM = np.random.RandomState(0)
IMAGES = RANDOM.randint(256, size=(7, 6, 5, 3)).astype(np.uint8)
LOWER = np.float32(np.tril(RANDOM.rand(5, 5)) + np.eye(5))
BANK = RANDOM.rand(40, 90).astype(np.float16).astype(np.float32)


def of_each(function):
    return lambda images: {"probabilities": jax.vmap(function)(images / np.float32(255))}


def written(function):
    return onnx_file.serialised(of_each(function), IMAGES.shape[1:], {})


def nested_loops(x):
    def step(total, row):
        return total / 2 + lax.map(lambda pixel: pixel * row.sum() + x.max(), row), row.min()

    total, least = lax.scan(step, jnp.ones((5, 3)), x)
    return lax.fori_loop(0, 3, lambda at, y: y + x[at + 1] * least[at], total)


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
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_gives_jaxs_result(name):
    (found,) = onnxruntime.InferenceSession(written(OPERATIONS[name])).run(None, {"images": IMAGES})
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
    contents = onnx_file.serialised(apply, images.shape[1:], {})
    (found,) = onnxruntime.InferenceSession(contents).run(None, {"images": images})
    np.testing.assert_allclose(found, apply(images)["probabilities"], rtol=1e-3, atol=1e-5)
    assert found.std(axis=0).min() > 1e-4
    (loop,) = (
        node for node in onnx.load_from_string(contents).graph.node if node.op_type == "Scan"
    )
    kinds = {node.op_type for node in loop.attribute[0].g.node}
    assert "Conv" in kinds and "Scan" not in kinds


def test_weights_are_stored_once_and_no_wider_than_they_need():
    contents = written(lambda x: BANK @ x.ravel() + jnp.sin(BANK.copy() @ jnp.exp(x).ravel()))
    assert BANK.nbytes / 2 < len(contents) < BANK.nbytes


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (jnp.sort, "the operation sort"),
        (lambda x: x + jax.random.normal(jax.random.key(0), x.shape), "sampled"),
        (lambda x: lax.map(lambda key: jax.random.bits(jax.random.key(key)), np.arange(2)), "samp"),
    ],
)
def test_what_cannot_be_translated_is_refused(function, cause):
    with pytest.raises(UserError, match=f"cannot be written as ONNX.*{cause}.*jax.export"):
        written(function)


def test_a_wrong_translation_is_refused_or_else_said_to_be_unchecked(monkeypatch, capsys):
    monkeypatch.setitem(translation._ELEMENTWISE, "sin", "Cos")
    with pytest.raises(UserError, match="probabilities would differ"):
        written(jnp.sin)
    monkeypatch.setattr(onnx_file.importlib.util, "find_spec", lambda _: None)
    written(jnp.sin)
    assert "not checked" in capsys.readouterr().err
