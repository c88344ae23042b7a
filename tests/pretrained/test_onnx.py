"""launch.export's files, against the predictor."""

import csv
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

from bda_jax import nets
from launch import export, predict, predictor
from launch.data import extras
from launch.runtime.console import UserError
from launch.shipping import onnx_file, translation
from tests.commands.running import ROOT, train
from tests.commands.test_translation import results
from tests.format_2 import write
from tests.format_3 import write as third
from tests.pretrained import cases
from tests.pretrained.test_backbones import tiny_siglip  # noqa: F401
from tests.pretrained.test_commands import IMAGES, LABELS
from tests.test_docs import DEPLOYED


def exported(workdir):
    export.main([f"--workdir={workdir}", "--output=model.onnx", "--trust_code"])
    session = onnxruntime.InferenceSession("model.onnx")
    stored = session.get_modelmeta().custom_metadata_map
    return session, {key: json.loads(value) for key, value in stored.items()}


def assert_matches(workdir, images):
    session, _ = exported(workdir)
    expected = predictor.load(workdir, trust_code=True).uncertainty(images)
    assert [output.name for output in session.get_outputs()] == ["probabilities", "novelty"]
    probs, novelty = results(onnx.load("model.onnx"), images[:7])
    np.testing.assert_allclose(probs, np.exp(expected.log_probs[:7]), atol=1e-3)
    np.testing.assert_allclose(novelty, expected.novelty[:7], rtol=1e-2)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def saved():
    shutil.copytree(write.SAVED, ".", dirs_exist_ok=True)
    write.write_backbone()
    return np.load("stripes.npz")["x_test"][..., None]


@pytest.fixture(scope="module")
def run(tmp_path_factory, settings):
    """Classes that overlap, so that the thresholds matter."""
    folder, random = tmp_path_factory.mktemp("private"), np.random.RandomState(0)
    rows = ["file,label,patient"]
    for row in range(90):
        image = random.randint(150, size=(12, 20, 3)) + random.randint(45, size=3)
        image[..., row % 3] += 50
        Image.fromarray(np.uint8(image)).save(folder / f"scan{row}.png")
        rows.append(f"scan{row}.png,{['röd', 'green', 'blue'][row % 3]},Ada{row}")
    (folder / "table.csv").write_text("\n".join(rows), encoding="utf-8")
    train(
        "pretrained_tick", folder / "table.csv", folder / "run", **settings, group_column="patient"
    )
    return folder / "run"


@pytest.mark.parametrize("name", write.RUNS)
def test_each_kind_of_model_matches_the_predictor(name, saved):
    assert_matches(name, saved)


@pytest.mark.slow
@pytest.mark.parametrize("case", cases.RANDOM)
def test_each_family_of_backbone_gives_its_tokens(case):
    module, weights = nets.load_pretrained(cases.RANDOM[case], cases.random_arrays(case))
    features = jax.jit(nets.token_features(module, resolution=42))

    def tokens(images):
        return {"tokens": features(weights, images / np.float32(127.5) - 1)}

    (found,) = results(onnx_file.translated(tokens, IMAGES.shape[1:], {}), IMAGES[:3])
    np.testing.assert_allclose(found, tokens(IMAGES[:3])["tokens"], rtol=1e-3, atol=1e-4)


def test_a_model_of_anomalies_on_tiles_gives_only_novelty(settings):
    np.savez("good.npz", x_train=IMAGES[:11], y_train=np.zeros(11, int))
    train("pretrained_anomaly", "good.npz", Path("run"), **settings, tile_size=14)
    (session, about), model = exported("run"), predictor.load("run")
    assert [output.name for output in session.get_outputs()] == ["novelty"]
    assert about["novelty_threshold"] == model.reference.novelty_threshold > 0
    assert "class_names" not in about
    (found,) = results(onnx.load("model.onnx"), IMAGES[11:])
    np.testing.assert_allclose(found, model.novelty(IMAGES[11:]), atol=1e-3)


def test_rare_patches_match_the_predictor(run):
    assert_matches(run, IMAGES)


@pytest.mark.slow
def test_a_pool_matches_the_predictor():
    shutil.copytree(third.SAVED, ".", dirs_exist_ok=True)
    write.write_backbone()
    assert_matches("pooled", np.load("stripes.npz")["x_test"][..., None])


@pytest.mark.slow
@pytest.mark.parametrize("size", [{}, {"num_inducing": 4}], ids=["exact", "sparse"])
def test_a_text_prior_matches_the_predictor(size, settings, tiny_siglip):  # noqa: F811
    np.savez("named.npz", x_train=IMAGES, y_train=np.array(["lion", "sea lion", "a"])[LABELS])
    text = {"text_prior": True, "text_backbone": tiny_siglip}
    train("pretrained_tick", "named.npz", Path("run"), **settings, **text, **size)
    assert_matches("run", IMAGES // 2)


@pytest.fixture
def rounded(saved):
    """A workdir whose backbone computes in bfloat16."""
    file = Path("linear/config.json")
    file.write_text(file.read_text().replace('"precision": "auto"', '"precision": "bfloat16"'))
    np.save("new.npy", saved)
    return ["--workdir=linear", "--output=model.onnx"]


def test_a_bfloat16_models_file_is_measured_against_that_model(rounded, saved, capsys):
    export.main([*rounded, "--data=new.npy"])
    stated = re.search(r"On (\d+) images.* (\S+) in probabilities", capsys.readouterr().err)
    found = onnxruntime.InferenceSession("model.onnx").run(None, {"images": saved})[0]
    own = np.exp(predictor.load("linear").uncertainty(saved).log_probs)
    assert int(stated[1]) == len(saved)
    assert float(stated[2]) == pytest.approx(np.abs(found - own).max(), rel=0.06, abs=1e-6)
    assert float(stated[2]) < 1e-3


def test_a_bfloat16_models_file_is_refused_if_it_is_far_off_or_unmeasured(rounded, monkeypatch):
    monkeypatch.setitem(translation._ELEMENTWISE, "erf", "Cos")
    with pytest.raises(UserError, match=r"from the run's data.*labels differ.*precision=float32"):
        export.main(rounded)
    Path("stripes.npz").unlink()
    with pytest.raises(UserError, match="Give --data some images"):
        export.main(rounded)
    assert not Path("model.onnx").exists()


def test_a_wrong_translation_is_refused(saved, monkeypatch):
    monkeypatch.setitem(translation._ELEMENTWISE, "exp", "Cos")
    with pytest.raises(UserError, match="on 3 test patterns, the file differs from the model"):
        exported("invariant")


def test_the_metadatas_rules_give_the_predictors_decisions(run):
    (session, about), model = exported(run), predictor.load(run)
    images = np.concatenate([model.read(run.with_name("table.csv"))[1] // 8 * 8, IMAGES // 3 * 7])
    probs, novelty = session.run(None, {"images": images})
    is_novel, top = novelty > about["novelty_threshold"], probs.max(axis=1)
    assert about["class_names"] == list(model.class_names) and 0 < is_novel.mean() < 1
    for coverage, least in about["label_set_thresholds"].items():
        expected = model.uncertainty(images, float(coverage))
        np.testing.assert_array_equal(is_novel, expected.is_novel)
        np.testing.assert_array_equal((probs >= least) | (top == probs.T).T, expected.label_set)
    for error, least in about["accept_thresholds"].items():
        accepted = ~is_novel & (top >= (least or np.inf))
        np.testing.assert_array_equal(accepted, model.accept(images, float(error)))
    assert about["accept_thresholds"]["0.01"] is None and 0 < accepted.mean() < 1


@pytest.mark.parametrize("is_grey", [False, True])
def test_the_docs_program_labels_a_jpeg_as_predict_does_without_jax(is_grey, run, saved):
    workdir, turned = "exact" if is_grey else run, Image.Exif()
    turned[0x0112] = 6
    photo = Image.fromarray(saved[0].repeat(3, 2) if is_grey else IMAGES[0] // 2 + 60)
    photo.rotate(90, expand=True).resize((1100, 1500)).save("photo.jpg", exif=turned)
    exported(workdir)
    predict.main([f"--workdir={workdir}", "--data=photo.jpg", "--output=p.csv", "--uncertainty"])
    (row,) = csv.DictReader(Path("p.csv").read_text(encoding="utf-8-sig").splitlines())
    without = "import sys; sys.modules.update(dict.fromkeys(['jax', 'onnx', 'launch', 'scipy']))\n"
    assert DEPLOYED
    for program in DEPLOYED:
        assert len([line for line in program.splitlines() if line]) <= 25
        command = [sys.executable, "-X", "utf8", "-c", f"{without}{program}print(novelty[0])"]
        label, confidence, novel, novelty = subprocess.check_output(command).decode().split()
        assert (label, novel.lower()) == (row["label"], row["is_novel"].lower())
        assert float(confidence) == pytest.approx(float(row["confidence"]), abs=1e-3)
        assert float(novelty) == pytest.approx(float(row["novelty"]), rel=1e-3)


def test_both_formats_have_one_metadata_and_no_path_file_name_or_group(run, backbone):
    _, about = exported(run)
    export.main([f"--workdir={run}", "--output=model.jax"])
    assert json.loads(Path("model.jax.json").read_text()) == about
    private = run.parent.name, backbone.name, str(ROOT), sys.prefix, ".py", "scan1.png", "Ada1"
    for name in "model.onnx", "model.jax", "model.jax.json":
        contents = Path(name).read_bytes()
        assert [text for text in private if text.encode() in contents] == []


def test_the_file_beside_an_export_is_guarded_too(run):
    with pytest.raises(UserError, match=r"overwrite the run's config\.json"):
        export.main([f"--workdir={run}", f"--output={run}/config", "--overwrite"])
    Path("notes.json").write_text("mine")
    with pytest.raises(UserError, match=r"notes\.json is not an earlier output"):
        export.main([f"--workdir={run}", "--output=notes"])
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("notes.json", "mine")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--output=model.PT", r"A \.pt file cannot be written"),
        ("--output=model.tflite", "ends in .onnx"),
        ("--output=model.onnx --platforms=cuda", "--platforms is for"),
        ("--output=model.jax --data=photos", "--data is for"),
        ("--output=model.onnx", "under 2 GiB"),
        ("--output=model.jax", "under 2 GiB"),
    ],
)
def test_a_refusal_writes_nothing(arguments, message, run, monkeypatch):
    monkeypatch.setattr(export, "_MOST_BYTES", 1000)
    with pytest.raises(UserError, match=message):
        export.main([f"--workdir={run}", *arguments.split()])
    assert list(Path().iterdir()) == []


def test_pip_is_given_the_projects_name_only_where_it_is_installed(run, monkeypatch):
    def command():
        with pytest.raises(UserError, match='needs the "onnx" extra') as error:
            export.main([f"--workdir={run}", "--output=model.onnx"])
        return shlex.split(str(error.value).split("`")[1])

    Path("METADATA").write_text("Name: bda-jax\nProvides-Extra: onnx\n")
    installed = [extras.metadata.Distribution.at(".")]
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.setattr(extras.metadata, "distributions", lambda name: installed)
    assert command() == [sys.executable, "-m", "pip", "install", "bda-jax[onnx]"]
    installed.clear()
    assert command()[-2:] == ["-e", f"{ROOT}[onnx]"]
