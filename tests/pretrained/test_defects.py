"""Rare patches, tiles, anomalies and maps."""

import csv
import json
import pickle
import shutil

import flax.linen as nn
import jax
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file
from sklearn.base import is_outlier_detector

from bda_jax import heads, kernels, nets
from bda_jax.heads import support
from bda_jax.kernels import rare_patches
from launch import audit, evaluate, export, predict, predictor, suggest
from launch.configs import named
from launch.data import splits
from launch.estimator import AnomalyDetector, ImageClassifier, UserError
from launch.workdir import trees
from tests.commands.running import train


class Pixels(nn.Module):
    """A backbone whose tokens are its patches' 48 values, in each of four layers."""

    patch_size: int = 4

    def __call__(self, images):
        count, height, width, _ = images.shape
        patches = images.reshape(count, height // 4, 4, width // 4, 4, 3).swapaxes(2, 3)
        patches = patches.reshape(count, height // 4, width // 4, 48)
        return [nets.Tokens(patches.mean((1, 2)), patches)] * 4


def marked(labels, seed=0):
    """Noisy surfaces of 12x12 patches. Class k > 0 has a patch of its own colour anywhere."""
    random = np.random.RandomState(seed)
    images = 0.5 + 0.2 * random.randn(len(labels), 48, 48, 3).astype(np.float32)
    places = random.randint(12, size=(len(labels), 2))
    for image, label, (row, col) in zip(images, labels, 4 * places, strict=True):
        image[row : row + 4, col : col + 4, label] -= 0.8 * (label > 0)
    return images, places


def rare_tokens(labels, seed=0):
    images, places = marked(labels, seed)
    features = jax.jit(nets.image_tokens(Pixels(), resolution=48))
    return jax.device_get(features({}, images)), places


def peaks(maps):
    return np.transpose(np.unravel_index(maps.reshape(len(maps), -1).argmax(1), maps.shape[1:]))


LABELS = np.arange(30) % 3


@pytest.fixture(scope="module")
def tokens():
    return rare_tokens(LABELS)[0]


@pytest.fixture(scope="module")
def rare(tokens):
    return heads.token_gp(tokens, LABELS)


def test_rare_patches_show_a_mark_that_pooling_hides(rare):
    x, places = rare_tokens(LABELS, seed=1)
    pooled = heads.token_gp(rare.posterior.inputs.pooled, LABELS)
    log_probs = jax.jit(lambda fit, x: fit.log_probs(x))
    assert (log_probs(rare, x).argmax(1) == LABELS).all()
    assert np.mean(log_probs(pooled, x.pooled).argmax(1) == LABELS) < 0.8
    maps = support.support_maps(rare, x, LABELS, np.zeros((30, 30), bool), (12, 12))
    np.testing.assert_array_equal(peaks(maps)[LABELS > 0], places[LABELS > 0])


def test_the_kernel_is_a_covariance_and_the_sum_of_its_parts(tokens):
    x = tokens
    kernel = kernels.RarePatchKernel(x).weighted(weights := np.arange(1, 15, dtype="f4"))
    gram, diag, terms, (parts, _) = jax.jit(
        lambda k: (k(x, x), k.diag(x), k.term_covariances(x, x), k.by_patch(x, x))
    )(kernel)
    assert np.linalg.eigvalsh(gram).min() > 0
    np.testing.assert_allclose(np.diag(gram), diag, rtol=1e-5)
    np.testing.assert_allclose(terms @ weights, gram, rtol=1e-5)
    of_class = terms[..., :12:3] @ weights[:12:3]
    np.testing.assert_allclose(parts.sum(axis=1) + of_class, gram, rtol=1e-5)
    with pytest.raises(ValueError, match="no distinct patches"):
        kernels.RarePatchKernel(x.pooled)


def test_the_evidence_drops_rare_patches_that_say_nothing(rare):
    x = jax.tree.map(np.copy, rare_tokens(0 * LABELS)[0])
    x.pooled[:] += np.eye(48, dtype="f4")[LABELS, None, None]
    with_them, without = (
        heads.token_gp(x, LABELS),
        heads.token_gp(x.pooled, LABELS),
    )
    np.testing.assert_allclose(with_them.left_out.log_probs, without.left_out.log_probs, atol=1e-2)


def test_an_objects_further_images_leave_the_kernels_weights_alone(rare, tokens):
    rows = np.repeat(np.arange(30), 3)
    fit = heads.token_gp(tokens[rows], LABELS[rows], groups=rows)
    noises = (each.posterior.prior.noise_variance for each in (fit, rare))
    np.testing.assert_allclose(*noises, rtol=0.3)
    x = rare_tokens(LABELS, seed=1)[0]
    assert (jax.jit(lambda fit: fit.log_probs(x))(fit).argmax(1) == LABELS).all()


@pytest.mark.parametrize("num_inducing", [12, 30])
def test_a_few_large_groups_still_give_the_kernel_every_image(rare, num_inducing):
    x, groups = rare.posterior.inputs.pooled, np.arange(30) // 15
    fits = (heads.token_gp(x, LABELS, groups=g, num_inducing=num_inducing) for g in (groups, None))
    found, expected = (fit.posterior.prior for fit in fits)
    for name in "scale", "log_weights":
        np.testing.assert_allclose(
            getattr(found.kernel, name), getattr(expected.kernel, name), 1e-4
        )


def test_the_examples_weights_give_the_left_out_mean(rare):
    posterior = rare.posterior
    weights = support.example_weights(rare, posterior.inputs, np.eye(30, dtype=bool))
    np.testing.assert_allclose(weights @ posterior.targets, posterior.leave_one_out()[0], atol=1e-3)


def test_tiles_join_into_the_whole_image():
    images = marked([1, 2])[0][:, :, :32]
    whole, tiled = (
        nets.patch_features(Pixels(), resolution=39, tile_size=size)({}, images) for size in (0, 16)
    )
    assert whole.shape == (2, 12, 8, 48)
    np.testing.assert_array_equal(whole, tiled)


def test_an_anomalys_variance_peaks_on_it_and_groups_are_left_out():
    features = nets.patch_features(Pixels(), resolution=48)
    normal, groups = np.asarray(features({}, marked([0] * 6)[0])), np.arange(6) // 2
    fit = heads.anomaly_gp(normal, groups=groups, num_patches=96)
    images, places = marked([1, 2, 1], seed=1)
    np.testing.assert_array_equal(peaks(np.asarray(fit.maps(features({}, images)))), places)
    others = fit.posterior.inputs[fit.owners > 1]
    without = fit.replace(posterior=fit.posterior.prior.condition(others, np.zeros(len(others))))
    np.testing.assert_allclose(fit.left_out.variance[:2], without.latent(normal[:2])[1][:, 0], 1e-3)


def test_the_distinct_patches_pass_smoothly_through_a_tie():
    """One of two marks in a subset grows until it is the more distinct."""
    angles = np.linspace(0.4, 0.6, 201, dtype="f4")
    x = np.tile(np.float32([1, 0, 0]), (len(angles), 8, 1))
    x[:, 0], x[:, 1, 0], x[:, 1, 2] = (np.cos(0.5), np.sin(0.5), 0), np.cos(angles), np.sin(angles)
    weights = jax.jit(jax.vmap(lambda a: rare_patches.distinct_weights(a, 1)[0]))(x)
    assert weights[0, 0] > 0.99 and weights[-1, 1] > 0.99
    assert abs(np.diff(weights, axis=0)).max() < 0.1


def test_the_kernel_passes_smoothly_through_a_change_of_the_rarest_patches(tokens):
    """One patch becomes a mark by degrees, and so takes another's place among the eight."""
    kernel, steps = kernels.RarePatchKernel(tokens), np.linspace(0, 0.15, 400, dtype="f4")
    x = tokens[np.zeros(len(steps), int)]
    commonest = rare_patches._rarity(x.patches[:1], kernel.references).argmin()
    x.patches[:, commonest, :, :16] += 8 * steps[:, None, None]

    @jax.jit
    def largest_step(kernel):
        covariance = kernel.term_covariances(x, tokens[:3])[..., -1]
        return abs(covariance[1:] - covariance[:-1]).max()

    assert largest_step(kernel) < largest_step(kernel.replace(is_continuous=False)) / 3


def write_permuted(original, folder):
    """Write a copy of a DINOv2 with the hidden units of each block's MLP in another order."""
    shutil.copytree(original, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    arrays, random = load_file(original / "model.safetensors"), np.random.RandomState(0)
    for mlp in [name.removesuffix("fc1.bias") for name in sorted(arrays) if "fc1.bias" in name]:
        order = random.permutation(len(arrays[f"{mlp}fc1.bias"]))
        for name, axis in ("fc1.bias", 0), ("fc1.weight", 0), ("fc2.weight", 1):
            arrays[mlp + name] = np.take(arrays[mlp + name], order, axis)
    save_file(arrays, folder / "model.safetensors")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pretrained_tick", "pretrained_anomaly"])
def test_the_order_of_a_backbones_sums_moves_no_prediction(name, backbone, tmp_path):
    write_permuted(backbone, tmp_path / "permuted")
    labels = np.arange(120) % 3
    images = np.uint8(np.clip(200 * marked(labels)[0], 0, 255))
    found = []
    for folder in backbone, tmp_path / "permuted":
        settings = {"backbone": str(folder), "resolution": 168}
        if name == "pretrained_tick":
            model = ImageClassifier(name, settings).fit(images[:30], labels[:30])
            found.append(model.predict_proba(images))
        else:
            model = AnomalyDetector(name, settings).fit(images[:30:3])
            found.append(model.score_samples(images[60:70]))
    assert 0 < abs(found[0] - found[1]).max() < 1e-3


@pytest.mark.parametrize("name", ["pretrained_tick", "pretrained_linear", "pretrained_anomaly"])
def test_a_frozen_backbone_computes_in_float32_unless_told_otherwise(name):
    assert {named(name).compute_dtype(x) for x in ("cpu", "gpu", "tpu")} == {jax.numpy.float32}
    assert named(name, precision="bfloat16").compute_dtype("cpu") == jax.numpy.bfloat16


def patches_of(labels, seed=0):
    return np.asarray(nets.patch_features(Pixels(), resolution=48)({}, marked(labels, seed)[0]))


@pytest.mark.parametrize(("defective", "shots"), [([], 1), ([0, 7, 13], 1), ([2, 3, 4, 5, 6], 2)])
def test_defective_images_among_the_normal_ones_are_named_and_give_no_patch(defective, shots):
    groups = np.arange(20).repeat(shots)
    is_bad = np.isin(groups, defective)
    fit = heads.anomaly_gp(patches_of(is_bad.astype(int)), groups=groups, num_patches=240)
    np.testing.assert_array_equal(fit.outliers, np.flatnonzero(is_bad))
    assert not is_bad[fit.owners].any()
    novelty = fit.held_out().variance
    threshold = novelty[~is_bad].max()
    assert (novelty[is_bad] > threshold).all()
    assert (fit.latent(patches_of([1] * 5, seed=1))[1] > threshold).all()


def test_a_rare_variant_of_a_good_part_is_kept():
    random = np.random.RandomState(0)
    variants = random.randn(2, 4, 4, 16)[(np.arange(30) % 5 == 0).astype(int)]
    patches = np.float32(variants + 0.15 * random.randn(*variants.shape))
    patches[1, 2, 2] *= -1
    assert heads.anomaly_gp(patches, num_patches=480).outliers.tolist() == [1]


def test_without_contamination_every_image_is_kept():
    patches = patches_of([1] + [0] * 19)
    assert len(heads.anomaly_gp(patches, num_patches=240, max_contamination=0).outliers) == 0


PARTS = np.random.RandomState(0).randint(100, 140, size=(16, 56, 56, 3)).astype(np.uint8)
PARTS[13:, 14:28, 42:] = 255, 0, 0


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """MVTec's layout."""
    folder, mask = tmp_path_factory.mktemp("parts"), PARTS[-1, ..., 0] == 255
    names = ["train/good"] * 10 + ["test/good"] * 3 + ["test/stain"] * 3
    for name in {*names, "ground_truth/stain"}:
        (folder / name).mkdir(parents=True)
    for row, name in enumerate(names):
        Image.fromarray(PARTS[row]).save(folder / name / f"{row:02}.png")
    for row in 13, 14, 15:
        Image.fromarray(mask).save(folder / f"ground_truth/stain/{row}_mask.png")
    return folder


@pytest.fixture(scope="module")
def finer(settings):
    return settings | {"resolution": 56}


@pytest.fixture(scope="module")
def workdir(tmp_path_factory, parts, finer):
    train("pretrained_anomaly", parts, folder := tmp_path_factory.mktemp("run"), **finer)
    return folder


def test_mvtecs_layout_is_scored(workdir, parts, finer, tmp_path, capsys):
    result = json.loads((workdir / "result.json").read_text())
    assert [result[x] for x in ("auroc", "detected", "peak_on_defect")] == [1, 1, 1]
    assert (result["num_examples"], result["pixel_auroc"] > 0.95) == (6, True)
    assert (workdir / "report.html").read_text().count("Its map") == 6
    evaluate.main([f"--workdir={workdir}"])
    assert json.loads(capsys.readouterr().out) == result
    with pytest.raises(UserError, match="pretrained_anomaly"):
        train("pretrained_tick", parts, tmp_path, **finer)


def test_predict_writes_novelty_and_overlays_and_export_agrees(workdir, tmp_path):
    (new := tmp_path / "new").mkdir()
    Image.fromarray(PARTS[13]).resize((112, 168), 0).save(new / "large.png")
    Image.fromarray(PARTS[0]).save(new / "seen.png")
    given = [f"--workdir={workdir}", f"--data={new}", f"--output={tmp_path}/p.csv"]
    predict.main([*given, f"--maps={tmp_path}/maps"])
    heading, large, seen = csv.reader((tmp_path / "p.csv").read_text().splitlines())
    assert (heading, large[2], seen[2]) == (["id", "novelty", "is_novel"], "true", "false")
    before, after = (
        np.asarray(Image.open(tmp_path / x)) for x in ("new/large.png", "maps/large.png.png")
    )
    assert (before != after)[63, 98].any()
    np.testing.assert_array_equal(before[140:, :28], after[140:, :28])
    export.main([f"--workdir={workdir}", f"--output={tmp_path}/model"])
    exported = jax.export.deserialize(bytearray((tmp_path / "model").read_bytes()))
    novelty = predictor.load(workdir).novelty(PARTS[11:14])
    np.testing.assert_allclose(exported.call(PARTS[11:14]), novelty, atol=1e-3)
    for command, arguments, message in (
        (predict, [*given, f"--maps={new}"], "new or empty folder"),
        (predict, [*given, "--uncertainty"], "needs a classifier"),
        (suggest, given, "needs a classifier"),
        (audit, given[::2], "needs a classifier"),
    ):
        with pytest.raises(UserError, match=message):
            command.main(arguments)


def test_a_flat_folder_says_how_many_it_needs_and_refits(parts, finer, tmp_path, capsys):
    flat = shutil.copytree(parts / "train/good", tmp_path / "flat")
    for name in "00.png", "01.png":
        (flat / name).unlink()
    assert train("pretrained_anomaly", flat, tmp_path / "run", **finer)["novelty_threshold"] is None
    assert (
        "10% needs 9 normal images of different groups, and there are 8" in capsys.readouterr().err
    )
    shutil.copy(parts / "train/good/00.png", flat)
    result = train("pretrained_anomaly", flat, tmp_path / "run", **finer)
    assert (
        result["novelty_threshold"]
        == predictor.load(tmp_path / "run").model.held_out_novelty().max()
    )


def test_a_defective_good_part_is_named_and_sets_no_threshold(finer, tmp_path, capsys):
    images = np.random.RandomState(1).randint(100, 140, size=(21, 56, 56, 3)).astype(np.uint8)
    images[7, 14:28, 42:] = 255, 0, 0
    (flat := tmp_path / "flat").mkdir()
    for row, image in enumerate(images):
        Image.fromarray(image).save(flat / f"{row:02}.png")
    result = train("pretrained_anomaly", flat, tmp_path / "run", **finer, false_alarm_rate=0.05)
    assert result["set_aside"] == ["07.png"] and "set aside: 07.png" in capsys.readouterr().err
    novelty = predictor.load(tmp_path / "run").model.held_out_novelty()
    assert result["novelty_threshold"] == np.delete(novelty, 7).max() < novelty[7]


def test_class_folders_give_their_normal_class(parts, finer, tmp_path):
    assert train("pretrained_anomaly", parts / "test", tmp_path / "a", **finer)["auroc"] == 1
    with pytest.raises(UserError, match=r"'good', 'stain'\. Set config\.normal_class"):
        train("pretrained_anomaly", parts / "test", tmp_path / "b", **finer, normal_class="fine")


def test_the_detector_follows_scikit_learns_conventions(workdir, finer, tmp_path):
    model = AnomalyDetector(settings=finer).fit(PARTS[:10])
    assert is_outlier_detector(model)
    assert model.predict(PARTS[[0, 13, 14]]).tolist() == [1, -1, -1]
    model.save(tmp_path)
    for again in *map(AnomalyDetector.load, [workdir, tmp_path]), pickle.loads(pickle.dumps(model)):
        np.testing.assert_array_equal(
            again.decision_function(PARTS), model.score_samples(PARTS) - model.offset_
        )
    with pytest.raises(
        ValueError, match="needs 9 normal images of different groups, and there are 5"
    ):
        AnomalyDetector(settings=finer).fit(PARTS[:10], groups=np.arange(10) // 2).predict(PARTS)
    with pytest.raises(UserError, match="AnomalyDetector"):
        ImageClassifier.load(workdir)


def test_a_fit_of_more_images_than_it_holds_keeps_its_pool_and_its_maps(finer, tmp_path):
    labels = np.arange(40) % 2
    images = np.uint8(
        np.clip(100 * marked(0 * labels)[0], 0, 100) + 150 * labels[:, None, None, None]
    )
    model = ImageClassifier(settings=finer | {"num_inducing": 8}, workdir=tmp_path)
    assert model.fit(images, [*labels[:20], *[-1] * 20]).score(images, labels) == 1
    assert predictor.load(tmp_path).maps(images[:2]).shape == (2, 4, 4)
    saved = trees.read(tmp_path / "model.npz").fitted.fit
    assert support.uses_pool(saved) and len(saved.inducing_rows) == 8


def test_a_classifier_explains_a_training_image_by_the_others(parts, finer, tmp_path):
    train("pretrained_tick", parts / "test", tmp_path, **finer)
    maps, nearest = predictor.load(tmp_path).explain(PARTS[13:14])
    assert (maps.shape, nearest[0, 0] in (4, 5), 3 in nearest) == ((1, 4, 4), True, False)
    assert "Its map" in (tmp_path / "report.html").read_text()


def test_a_high_resolution_keeps_the_pixels_and_a_low_one_says_so(tmp_path, capsys):
    np.savez(
        path := tmp_path / "large.npz",
        x_train=PARTS[:2].repeat(20, 1).repeat(20, 2),
        y_train=[0, 1],
    )
    for resolution, side in (224, 256), (1120, 1120):
        data = splits.load(named("pretrained_tick", data=str(path), resolution=resolution))
        assert data.description.image_shape == (side, side, 3)
        assert ("5 times smaller" in capsys.readouterr().err) == (resolution == 224)
