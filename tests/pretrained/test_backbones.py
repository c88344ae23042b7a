import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from bda_jax import nets
from launch import predictor
from launch.estimator import ImageClassifier
from launch.runtime import backbones
from launch.runtime.console import UserError
from tests.kernels.support import equations
from tests.pretrained import cases
from tests.pretrained.test_commands import IMAGES, LABELS

published = pytest.mark.skipif(
    not os.environ.get("BDA_JAX_TEST_WEIGHTS"), reason="set BDA_JAX_TEST_WEIGHTS=1 to download them"
)


def assert_as_recorded(case, module, variables):
    layers = jax.jit(module.apply)(variables, cases.images())
    expected = np.load(cases.FOLDER / "recorded.npz")[case]
    np.testing.assert_allclose(cases.excerpt(layers), expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("case", cases.RANDOM)
def test_random_weights_give_what_pytorch_gave(case):
    assert_as_recorded(case, *nets.load_pretrained(cases.RANDOM[case], cases.random_arrays(case)))


@published
@pytest.mark.parametrize("name", cases.PUBLISHED)
def test_published_weights_give_what_pytorch_gave(name):
    assert_as_recorded(name, *backbones.load(name))


@pytest.fixture
def tiny_siglip(tmp_path):
    cases.write_siglip(tmp_path)
    return str(tmp_path)


@pytest.mark.parametrize("case", ["siglip", pytest.param(cases.SIGLIP, marks=published)])
def test_images_and_class_names_are_embedded_as_pytorch_did(case, tiny_siglip):
    backbone = tiny_siglip if case == "siglip" else case
    module, variables = backbones.load(backbone)
    embed = jax.jit(nets.siglip.image_embeddings, static_argnums=0)
    expected = np.load(cases.FOLDER / "recorded.npz")
    embeddings = embed(module, variables, cases.images())
    np.testing.assert_allclose(embeddings, expected[f"{case} embeddings"], atol=1e-5)
    directions = backbones.class_directions(backbone, cases.CLASS_NAMES)
    np.testing.assert_allclose(directions, expected[f"{case} directions"], atol=1e-4, rtol=1e-5)


@pytest.mark.slow
def test_the_text_prior_goes_through_a_fit_and_its_workdir(tiny_siglip, settings, tmp_path):
    both = settings | {"text_prior": True, "text_backbone": str(tiny_siglip)}
    names = np.array(["lion", "sea lion", "a"])[LABELS]
    model = ImageClassifier(settings=both, workdir=tmp_path / "run").fit(IMAGES[:9], names[:9])
    assert model.score(IMAGES, names) == 1
    probs = predictor.load(tmp_path / "run")(IMAGES)
    np.testing.assert_allclose(probs, model.predict_proba(IMAGES), atol=1e-3)


def test_only_class_names_need_the_text_tower(tiny_siglip, tmp_path, monkeypatch):
    given = []
    monkeypatch.setattr(nets.pretrained, "on_host", lambda _, arrays, *__: given.extend(arrays))
    backbones.load(tiny_siglip)
    assert {name.split(".")[0] for name in given} == {"vision_model"}
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(UserError, match=r"has no tokenizer\.json"):
        backbones.class_directions(tiny_siglip, ["lion"])
    (tmp_path / "config.json").write_text(json.dumps(cases.RANDOM["dinov2"]))
    with pytest.raises(UserError, match="class names need SigLIP"):
        backbones.class_directions(tiny_siglip, ["lion"])


@pytest.mark.parametrize("case", ["swiglu", "siglip"])
def test_bfloat16_rounds_only_the_factors_of_products(case):
    exact, variables = nets.load_pretrained(cases.RANDOM[case], cases.random_arrays(case))
    rounded, images = exact.clone(dtype=jnp.bfloat16), cases.images()[:, :28, :42]
    steps = list(equations(jax.make_jaxpr(rounded.apply)(variables, images)))
    halved = {x.primitive.name for x in steps if any(v.aval.dtype == "bfloat16" for v in x.outvars)}
    assert halved == {"convert_element_type"}
    products = [x for x in steps if x.primitive.name == "dot_general" and not x.params["precision"]]
    assert {v.aval.dtype.name for x in products for v in x.invars} == {"bfloat16"}

    def token_and_gradient(module):
        token, back = jax.vjp(lambda v: module.apply(v, images)[-1].class_token, variables)
        return token, ravel_pytree(back(jnp.ones_like(token)))[0]

    results = (jax.jit(token_and_gradient, static_argnums=0)(x) for x in (exact, rounded))
    for expected, actual in zip(*results, strict=True):
        assert 0 < np.linalg.norm(actual - expected) < 0.03 * np.linalg.norm(expected)


def test_grey_images_are_colour_images_with_equal_channels():
    module, variables = nets.load_pretrained(cases.RANDOM["dinov2"], cases.random_arrays("dinov2"))
    grey = cases.images()[..., :1]
    apply = jax.jit(lambda images: module.apply(variables, images)[-1].patch_tokens)
    assert apply(grey).shape == (2, 3, 7, 16)
    np.testing.assert_allclose(apply(grey), apply(grey.repeat(3, 3)), atol=1e-5)
    with pytest.raises(ValueError, match="1 or 3 channels"):
        apply(grey.repeat(4, 3))


def test_other_and_partial_models_are_refused():
    arrays = cases.random_arrays("dinov2")
    with pytest.raises(ValueError, match="type 'bert'"):
        nets.load_pretrained({"model_type": "bert"}, arrays)
    del arrays["layernorm.bias"]
    with pytest.raises(ValueError, match=r"without 'layernorm\.bias'"):
        nets.load_pretrained(cases.RANDOM["dinov2"], arrays)
