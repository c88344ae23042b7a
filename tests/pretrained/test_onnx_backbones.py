"""Any image model in an ONNX file, as a backbone."""

import os
import pickle
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import pytest
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from bda_jax import nets
from launch import export, predict, predictor, suggest
from launch.configs import Task, named
from launch.estimator import AnomalyDetector, ImageClassifier, ImageRegressor, UserError
from launch.features.encoders import PixelEncoder
from launch.runtime import backbones, devices
from launch.runtime.batches import Batched
from launch.runtime.onnx_backbone import session
from launch.runtime.onnx_backbone.layers import layers_of
from tests.commands.running import train
from tests.marks import slow
from tests.pretrained.onnx_files import DEVIATION, MEAN, WEIGHTS, WIDTH, patches, write
from tests.pretrained.page import COLOURS, Page, flags_of, rows_of, write_colours
from tests.pretrained.test_commands import IMAGES, LABELS, NAMES, photos  # noqa: F401

PIXELS = np.random.RandomState(0).rand(3, 16, 16, 3).astype(np.float32)
PATCHES = patches((PIXELS - MEAN) / DEVIATION)
SMALL = {"resolution": 16, "batch_size": 10}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.onnx"


def network(backbone, **settings):
    return named("pretrained_tick", backbone=backbone, **SMALL | settings).pinned()._network()


def layers(backbone, pixels=PIXELS, **settings):
    return jax.jit(network(backbone, **settings).apply)({}, 2 * pixels - 1)


def tokens(config, images):
    task = Task(
        image_shape=images.shape[1:],
        class_counts=(1,),
        schedule_steps=1,
        dtype=np.float32,
        axis_name=None,
    )
    function, weights = config.pinned().make_backbone(task).load()
    return jax.jit(function)(weights, images)


@pytest.mark.parametrize(
    "form",
    [
        {"shape": ("n", 3, "h", "w")},
        {"shape": ("n", "c", "h", "w")},
        {"shape": ("n", "h", "w", 3), "outputs": "maps_last"},
        {"shape": (1, 3, 16, 16)},
        {"shape": (2, 16, 16, 3)},
        {"dtype": np.float16},
        {"external": True},
        {"outputs": "grid"},
        {"outputs": "logits maps"},
        {"outputs": "traced_size"},
        {"outputs": "traced_batch"},
    ],
    ids=str,
)
def test_each_form_of_file_gives_the_same_patches(form, file):
    ((class_token, found),) = layers(write(file, **form))
    np.testing.assert_allclose(found, PATCHES, atol=2e-3)
    np.testing.assert_allclose(class_token, PATCHES.mean(axis=(1, 2)), atol=2e-3)


@pytest.mark.parametrize("outputs", ["tokens", "grid vector logits", "pooled maps"])
def test_the_class_token_leads_the_grid_or_is_a_vector_beside_it(outputs, file):
    ((class_token, found),) = layers(write(file, outputs), PIXELS[:, :8])
    np.testing.assert_allclose(found, PATCHES[:, :2], atol=1e-5)
    np.testing.assert_allclose(class_token, PATCHES[:, :2].max(axis=(1, 2)), atol=1e-5)


def test_layers_come_in_the_order_of_the_graph_unless_they_are_named(file):
    def widths(**settings):
        return [x.class_token.shape[1] for x in layers(write(file, "narrow maps"), **settings)]

    assert (widths(), widths(backbone_outputs="narrow, maps")) == ([6, 4], [4, 6])
    found = tokens(named("pretrained_tick", backbone=str(file), **SMALL), 2 * PIXELS - 1)
    assert found.pooled.shape == (3, 2, 17, WIDTH) and not found.pooled[:, 1, :, 4:].any()


@pytest.mark.parametrize(
    ("shapes", "size", "expected"),
    [
        ([(261, 384)], (224, 224), ((16, 16), 384, 5)),  # DINOv2 with registers
        ([(729, 1152)], (384, 384), ((27, 27), 1152, 0)),  # SigLIP, whose 14 does not divide 384
        ([(394, 768)], (224, 448), ((14, 28), 768, 2)),  # DeiT
        ([(2048, 5, 12)], (224, 448), ((5, 12), 2048, 0)),  # Inception
        ([(7, 7, 768)], (224, 224), ((7, 7), 768, 0)),  # Swin
    ],
)
def test_the_shapes_of_published_models_are_read(shapes, size, expected):
    (layer,) = layers_of(dict(zip("a", shapes, strict=True)), size)
    assert (layer.grid, layer.width, layer.leading) == expected


@pytest.mark.parametrize("shape", [(384, 196), (12, 64, 197), (3, 8, 14, 14)])
def test_a_shape_without_a_grid_is_refused(shape):
    with pytest.raises(ValueError, match="not a vector, a map, or a grid of tokens"):
        layers_of({"a": shape}, (224, 224))


def test_a_cube_is_laid_out_as_the_other_maps_and_is_refused_alone():
    for other, is_first in ((128, 32, 32), True), ((32, 32, 128), False):
        assert layers_of({"a": (64,) * 3, "b": other}, (256, 256))[0].is_channels_first == is_first
    for tokens_beside in {}, {"b": (257, 384)}:
        with pytest.raises(ValueError, match="which axis has the channels"):
            layers_of({"a": (64,) * 3} | tokens_beside, (256, 256))


def test_attention_is_not_taken_for_a_map():
    with pytest.raises(ValueError, match=r"attentions is .* looks like the attention.*outputs"):
        layers_of({"hidden": (197, 768), "attentions": (12, 197, 197)}, (224, 224))


def test_pixels_are_normalised_as_the_command_or_else_the_file_says(file):
    def assert_sees(expected, pixels=PIXELS, statistics="own", **form):
        ((_, found),) = layers(write(file, **form), pixels, pixel_statistics=statistics)
        np.testing.assert_allclose(found, patches(expected), atol=1e-5)

    assert_sees(PIXELS, statistics="0/1", metadata={})
    assert_sees((PIXELS - [0.1, 0.2, 0.3]) / 0.5, statistics="0.1,0.2,0.3/0.5")
    assert_sees((PIXELS - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225], statistics="ImageNet")
    assert_sees(np.round(255 * PIXELS) / 255, dtype=np.uint8, metadata={})
    assert_sees((PIXELS[..., :1] - MEAN) / DEVIATION, pixels=PIXELS[..., :1])
    grey = PIXELS @ [[0.299], [0.587], [0.114]]
    assert_sees(2 * grey - 1, statistics="0.5/0.5", shape=("n", 1, "h", "w"))


def test_a_quantised_models_tokens_do_not_depend_on_the_batch(file):
    pixels = np.stack([0.5 + PIXELS[0] / 10, PIXELS[1]])
    together, alone = (layers(write(file, "quantised"), x)[0][1] for x in (pixels, pixels[:1]))
    np.testing.assert_array_equal(together[:1], alone)


def test_a_file_of_one_size_sees_whole_images_or_tiles_at_that_size(file):
    backbone, image = write(file, shape=("n", 3, 16, 16)), np.hstack(2 * PIXELS[:2] - 1)[None]
    whole = tokens(named("pretrained_anomaly", backbone=backbone, resolution=40), image)
    tiled = named("pretrained_anomaly", backbone=backbone, resolution=22, tile_size=16)
    assert whole.shape == (1, 4, 4, WIDTH)
    np.testing.assert_allclose(tokens(tiled, image)[0], np.hstack(PATCHES[:2]), atol=1e-3)


@pytest.mark.parametrize(
    ("form", "settings", "message"),
    [
        ({"metadata": {}}, {}, "does not say how its pixels are normalised"),
        ({"metadata": {"image_mean": "[0.5]"}}, {}, "does not say how"),
        ({"metadata": {"image_mean": "{}", "image_std": "1"}}, {}, "must be JSON lists"),
        ({}, {"pixel_statistics": "0.5/0"}, "pixel_statistics must be own, imagenet, or"),
        ({}, {"pixel_statistics": "123.7,116.3,103.5/58.4,57.1,57.4"}, "divide both by 255"),
        ({}, {"pixel_statistics": "0/255"}, "divide both by 255"),
        ({"metadata": {"image_mean": "127.5", "image_std": "1"}}, {}, "divide both by 255"),
        ({"dtype": np.uint8}, {"pixel_statistics": "imagenet"}, "uint8 pixels as they are"),
        ({"shape": ("n", 1, "h", "w")}, {}, "takes grey images"),
        ({"shape": ("n", 4, 16, 16)}, {}, "of 1 or 3 channels.*4x16x16"),
        ({"dtype": np.int64}, {}, "expected an input.*INT64"),
        ({"more_inputs": ["input_ids"]}, {}, "input_ids.*only the image encoder"),
        ({"outputs": "vector logits"}, {}, "several vectors.*backbone_outputs"),
        ({"outputs": "maps label"}, {}, "label is not an array of floats.*backbone_outputs"),
        ({"outputs": "batch_mean", "shape": (2, 3, 16, 16)}, {}, "a row for each image"),
        ({}, {"backbone_outputs": "other"}, "no output 'other', only maps"),
        ({"outputs": "traced_size"}, {"resolution": 32}, "give that as config.resolution"),
        ({"outputs": "training"}, {}, r"model\.eval\(\)"),
        ({"outputs": "random"}, {}, r"model\.eval\(\)"),
        ({"outputs": "not_finite"}, {}, "not finite"),
        ({"outputs": "huge"}, {}, "token_precision=float32"),
        ({}, {"precision": "bfloat16"}, "precision of its export"),
        ({}, {"config": "pretrained_gmcem_warp"}, "cannot be fine-tuned"),
        ({"outputs": "vector"}, {"config": "pretrained_anomaly"}, "gives only a vector"),
    ],
    ids=lambda x: x[:20] if isinstance(x, str) else "",
)
def test_a_misfit_is_refused_before_any_image_is_read(form, settings, message, file):
    settings = SMALL | {"config": "pretrained_tick"} | settings
    with pytest.raises(UserError, match=message):
        named(settings.pop("config"), backbone=write(file, **form), **settings).pinned()


def test_a_file_that_cannot_be_used_is_named_with_the_cause(file, backbone, monkeypatch):
    write(file, external=True)
    with pytest.raises(UserError, match=r"can only be a frozen config\.backbone"):
        backbones.load(str(file))
    with pytest.raises(UserError, match="class names need SigLIP's text tower"):
        named("pretrained_tick", text_prior=True, text_backbone=str(file)).pinned()
    with pytest.raises(UserError, match=r"only for a backbone in a \.onnx file"):
        named("pretrained_tick", backbone=str(backbone), backbone_outputs="maps").pinned()
    Path(f"{file}.data").write_bytes(b"short")
    with pytest.raises(UserError, match="ONNX Runtime cannot load it"):
        network(str(file))
    Path(f"{file}.data").unlink()
    with pytest.raises(UserError, match=r"weights are in .*model\.onnx\.data, which is not there"):
        network(str(file))
    for contents in b"", b"version 1 of a pointer", file.read_bytes()[:200]:
        file.write_bytes(contents)
        with pytest.raises(UserError, match="not an ONNX model"):
            network(str(file))
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(UserError, match='needs the "onnx" extra'):
        network(str(file))


def test_batches_run_side_by_side_without_pure_callback(file):
    """On a CPU it can deadlock, though only now and then."""
    loaded = network(write(file))
    batched = Batched(lambda _, x: loaded.apply({}, 2 * x - 1)[0].patch_tokens, threads=3)
    np.testing.assert_allclose(batched.joined({}, PIXELS, 1), PATCHES, atol=1e-5)
    assert "pure_callback" not in str(jax.make_jaxpr(loaded.apply)({}, PIXELS))


def test_a_gpu_provider_is_asked_for_where_it_is_installed(file, monkeypatch):
    asked, usual = [], onnxruntime.InferenceSession

    def on_cpu(path, options, providers):
        asked.append(providers[0])
        return usual(path, options, [session.CPU])

    monkeypatch.setattr(onnxruntime, "InferenceSession", on_cpu)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [session.CUDA, session.CPU])
    monkeypatch.setattr(devices, "has_accelerator", lambda: True)
    started = network(write(file)).started(2)
    ((_, found),) = jax.jit(started.apply)({}, 2 * PIXELS - 1)
    np.testing.assert_allclose(found, PATCHES, atol=1e-5)
    assert started.session.batch_size == 2
    assert asked == [session.CPU, (session.CUDA, {"device_id": 0, "use_tf32": 0})]


@pytest.fixture(scope="module")
def run(tmp_path_factory, photos):  # noqa: F811
    folder = tmp_path_factory.mktemp("onnx")
    backbone = write(folder / "model.onnx", "maps tokens logits", external=True)
    assert (
        train("pretrained_tick", photos, folder / "run", backbone=backbone, **SMALL)["error"] == 0
    )
    return folder / "run"


def test_a_run_predicts_draws_maps_and_suggests(run, photos, tmp_path):  # noqa: F811
    output = [f"--output={tmp_path}/p.csv", f"--maps={tmp_path}/maps"]
    predict.main([f"--workdir={run}", f"--data={photos}", *output])
    rows = rows_of((tmp_path / "p.csv").read_text("utf-8"))
    assert [row["label"] for row in rows] == sorted(NAMES[LABELS])
    assert len(list((tmp_path / "maps").rglob("*.png"))) == len(IMAGES)
    model = pickle.loads(pickle.dumps(ImageClassifier.load(run)))
    assert min(model.suggest(np.concatenate([IMAGES, 255 - IMAGES]), 2)) >= len(IMAGES)
    pure = jax.jit(predictor.load(run))(IMAGES[:3] // 2)
    np.testing.assert_allclose(pure, model.predict_proba(IMAGES[:3] // 2), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("outputs", ["maps tokens", "vector"])
def test_suggest_and_the_page_start_from_a_file(outputs, file, tmp_path):
    settings, heap = (
        SMALL | {"backbone": write(file, outputs)},
        write_colours(tmp_path / "heap", 24),
    )
    suggest.main([f"--data={heap}", "--count=3", f"--output={tmp_path}/s.csv", *flags_of(settings)])
    chosen = [row["id"] for row in rows_of((tmp_path / "s.csv").read_text("utf-8"))]
    assert {name.split()[0] for name in chosen} == set(COLOURS)
    page = Page(heap, tmp_path / "run", settings, COLOURS)
    page.mark(sorted(page.models.ids)[::2], "random")
    page.models.start()
    page.until("isCurrent")
    tiles, why = page.view("grid"), page.get("why/1")
    page.models.close()
    assert tiles and all(tile["guess"] == tile["name"].split()[0] for tile in tiles)
    assert ("have maps" if outputs == "vector" else "base64") in why.text


@pytest.mark.parametrize("name", ["whole.onnx", "whole.jax"])
def test_a_run_cannot_be_exported(name, run, tmp_path):
    with pytest.raises(UserError, match="ONNX backbone cannot be exported"):
        export.main([f"--workdir={run}", f"--output={tmp_path / name}"])
    assert list(tmp_path.iterdir()) == []


def test_a_workdir_notices_that_its_file_has_moved_or_changed(run, photos, tmp_path):  # noqa: F811
    workdir, first, second = (tmp_path / name for name in ("run", "first", "second"))
    shutil.copytree(run, workdir)
    shutil.copytree(run.parent, first, ignore=shutil.ignore_patterns("run"))
    train("pretrained_tick", photos, workdir, backbone=first / "model.onnx", **SMALL)
    first.rename(second)
    with pytest.raises(UserError, match=r"no backbone at .*first.*repeat the training command"):
        predictor.load(workdir)
    train("pretrained_tick", photos, workdir, backbone=second / "model.onnx", **SMALL)
    predictor.load(workdir)
    data = second / "model.onnx.data"
    before = data.stat()
    data.write_bytes((-WEIGHTS).tobytes())
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(UserError, match="are not the run's"):
        predictor.load(workdir)


def test_the_cache_keeps_apart_weights_outputs_and_statistics(file):
    def identity(weights=WEIGHTS, **settings):
        backbone = write(file, "maps tokens", weights=weights, external=True)
        task = Task(
            image_shape=(8, 8, 3), class_counts=(1,), schedule_steps=1, dtype="f", axis_name=None
        )
        return named("pretrained_tick", backbone=backbone, **settings).make_backbone(task).identity

    others = {"weights": -WEIGHTS}, {"backbone_outputs": "maps"}, {"pixel_statistics": "0/1"}
    assert len({identity(), identity(), *(identity(**other) for other in others)}) == 4


def test_a_loaded_network_keeps_its_weights_when_its_files_are_written_again(file):
    loaded = network(write(file, external=True)).started(1)
    before = jax.jit(loaded.apply)({}, PIXELS)[0].class_token
    with Path(f"{file}.data").open("r+b") as data:
        data.write((-WEIGHTS).tobytes())
    np.testing.assert_array_equal(jax.jit(loaded.apply)({}, PIXELS)[0].class_token, before)


@pytest.mark.parametrize("config", ["pretrained_tick", slow("pretrained_linear")])
def test_vectors_alone_classify_and_transform_but_give_no_maps(config, file, tmp_path):
    settings = SMALL | {"backbone": write(file, "pooled"), "token_precision": "float32"}
    images = IMAGES.repeat(2, axis=1)[:, :16, :16]
    model = ImageClassifier(config, settings, tmp_path / "run")
    features = model.fit_transform(images, LABELS)
    expected = patches((images / 255 - MEAN) / DEVIATION).max(axis=(1, 2))
    np.testing.assert_allclose(features, expected, atol=1e-5)
    assert model.score(images, LABELS) == 1 and len(model.get_feature_names_out()) == WIDTH
    with pytest.raises(UserError, match="have maps"):
        model.maps(images)


@pytest.mark.parametrize("outputs", ["tokens", slow("vector")])
def test_a_regression_learns_from_a_file(outputs, file):
    model = ImageRegressor(settings=SMALL | {"backbone": write(file, outputs)})
    assert model.fit(IMAGES[:12], LABELS[:12]).score(IMAGES[12:], LABELS[12:]) > 0.8
    assert model.transform(IMAGES).shape == (len(IMAGES), WIDTH)


def test_transform_gives_a_built_in_backbones_class_token_and_needs_a_backbone(settings):
    model = ImageClassifier("pretrained_linear", settings).fit(IMAGES, LABELS)
    module, weights = backbones.load(settings["backbone"])
    expected = jax.jit(nets.token_features(module, resolution=28))(weights, IMAGES / 127.5 - 1)
    found = model.transform([Image.fromarray(image) for image in IMAGES])
    np.testing.assert_allclose(found, expected[:, -1, 0], atol=5e-3)
    with pytest.raises(NotFittedError):
        clone(model).transform(IMAGES)
    model._predictor.model.encoder = PixelEncoder()
    with pytest.raises(UserError, match="this config has none"):
        model.transform(IMAGES)


def test_anomalies_are_found_and_placed(file):
    images = np.random.RandomState(0).randint(40, 50, (13, 16, 16, 3)).astype(np.uint8)
    images[-1, 4:8, 8:] = 255, 0, 0
    model = AnomalyDetector(settings=SMALL | {"backbone": write(file, "tokens")}).fit(images[:-1])
    (found,) = model.maps(images[-1:])
    assert model.predict(images[-1:]) == -1
    assert np.argwhere(found > 0.5).tolist() == [[1, 2], [1, 3]]
