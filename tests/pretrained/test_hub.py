"""Fetching and pinning backbones, against a stand-in for the Hub on loopback."""

import hashlib
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub.constants
import jax
import numpy as np
import pytest
from safetensors.numpy import save

from bda_jax.nets import pretrained
from launch.runtime import backbones
from launch.runtime.console import UserError
from tests.pretrained import cases

NAME, FIRST, SECOND = "some/model", "a" * 40, "b" * 40
CONFIG, WEIGHTS, PREPROCESSOR = "config.json", "model.safetensors", "preprocessor_config.json"
FILES = {
    CONFIG: json.dumps(cases.RANDOM["dinov2"]).encode(),
    WEIGHTS: save(cases.random_arrays("dinov2")),
}
OWN = b'{"image_mean": [0.5, 0.4, 0.3], "image_std": 0.25}'


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, (*_, revision, file) = self.server, self.path.split("/")
        commit = hub.main if revision == "main" else revision
        body, status, code = hub.commits.get(commit, {}).get(file, b""), 200, ""
        hub.requests.append(file)
        if refusals := hub.refusals.get((self.command, file)):
            body, (status, code) = b"", refusals.pop()
        elif not body:
            status, code = 404, "EntryNotFound" if commit in hub.commits else "RevisionNotFound"
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", len(body))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.main, server.commits = FIRST, {FIRST: dict(FILES)}
        server.requests, server.refusals = [], {}
        server.url = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("time.sleep", lambda _: threading.Event().wait(0.001))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def folder_with(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return str(folder)


def test_a_pin_fetches_its_own_files_after_main_moves(hub, tmp_path, monkeypatch):
    pin = backbones.pin(NAME)
    assert pin == (NAME, hashlib.sha256(FILES[WEIGHTS]).hexdigest(), pin.config_sha256, FIRST)
    hub.main = SECOND
    hub.commits[SECOND] = FILES | {
        WEIGHTS: save(cases.random_arrays("registers")),
        PREPROCESSOR: OWN,
    }
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "elsewhere"))
    assert all(map(str.__ne__, backbones.pin(NAME)[1:], pin[1:]))
    assert backbones.pin(NAME, pin.revision) == pin
    assert backbones.load(NAME)[0].num_registers == 3
    assert backbones.load(NAME, revision=pin.revision)[0].num_registers == 0
    with pytest.raises(UserError, match="has no revision ccc"):
        backbones.locate(NAME, "c" * 40)
    assert backbones.pin(folder_with(tmp_path, FILES), FIRST) == (str(tmp_path), *pin[1:3], "")


def test_a_folders_pin_follows_its_values_and_not_their_spacing(tmp_path, monkeypatch):
    def pin(files):
        return backbones.pin(folder_with(tmp_path, files))

    first, config = pin(FILES), cases.RANDOM["dinov2"]
    with monkeypatch.context() as patch:
        patch.delattr(hashlib, "file_digest")  # The weights are not read twice.
        assert pin({CONFIG: json.dumps(config, indent=2, sort_keys=True).encode("utf-16")}) == first
    assert pin({CONFIG: json.dumps(config | {"num_attention_heads": 4}).encode()}) != first
    assert pin({CONFIG: FILES[CONFIG], PREPROCESSOR: OWN}).config_sha256 != first.config_sha256
    assert pin({WEIGHTS: b"other"}).sha256 == hashlib.sha256(b"other").hexdigest()
    with pytest.raises(UserError, match=r"its preprocessor_config\.json is not a JSON object"):
        pin({PREPROCESSOR: b"<html>"})


def test_a_cached_model_needs_no_requests_and_a_pinned_one_no_client(hub, tmp_path, monkeypatch):
    backbones.pin(NAME)
    hub.requests.clear()
    _, variables = backbones.load(NAME)
    assert not hub.requests
    assert {type(leaf) for leaf in jax.tree.leaves(variables)} == {np.ndarray}
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    code = (
        "import sys; from launch.runtime.model_files import find;"
        f"find('{NAME}', '{WEIGHTS}', '{FIRST}');"
        "assert 'huggingface_hub.file_download' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=cases.FOLDER.parents[1])


def test_a_cache_of_only_weights_and_config_works_offline(hub, monkeypatch, capsys):
    backbones.locate(NAME)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert backbones.load(NAME)[0].statistics.mean == (0.485, 0.456, 0.406)
    assert f"Cannot fetch {PREPROCESSOR}" in capsys.readouterr().err


def test_pixels_take_the_models_own_mean_and_deviation(hub, tmp_path):
    hub.commits[FIRST][PREPROCESSOR] = OWN
    own, variables = backbones.load(NAME)
    usual, _ = backbones.load(folder_with(tmp_path, FILES))
    normalised = ((cases.images() + 1) / 2 - [0.5, 0.4, 0.3]) / 0.25
    same = 2 * (normalised * [0.229, 0.224, 0.225] + [0.485, 0.456, 0.406]) - 1
    both = jax.jit(lambda v: (own.apply(v, cases.images()), usual.apply(v, same)))(variables)
    np.testing.assert_allclose(*map(cases.excerpt, both), atol=1e-4)

    timm = {"architecture": "resnet18", "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.1] * 3}}
    assert pretrained.pixel_statistics(timm, {}) == ((0.5,) * 3, (0.1,) * 3)
    assert pretrained.pixel_statistics({}, {"do_normalize": False}) == ((0,) * 3, (1,) * 3)
    for wrong in 0, None, [1, 1]:
        with pytest.raises(ValueError, match="positive deviations"):
            pretrained.pixel_statistics({}, {"image_std": wrong})


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_a_busy_hub_is_asked_again(hub, method):
    hub.refusals[method, WEIGHTS] = [(429, ""), (503, ""), (429, "")]
    assert backbones.locate(NAME)[1].read_bytes() == FILES[WEIGHTS]
    assert not hub.refusals[method, WEIGHTS]


@pytest.mark.parametrize(
    ("file", "refusal", "message"),
    [
        (CONFIG, (429, ""), r"stayed busy \(HTTP 429\)"),
        (WEIGHTS, (503, ""), r"stayed busy \(HTTP 503\)"),
        (CONFIG, (401, "GatedRepo"), "is gated.*HF_TOKEN"),
        (WEIGHTS, (403, "GatedRepo"), "is gated"),
        (CONFIG, (401, "RepoNotFound"), "no model some/model, or it is private"),
        (WEIGHTS, (404, ""), r"has no model\.safetensors\. "),
    ],
)
def test_a_refusal_is_named(hub, file, refusal, message):
    hub.refusals["HEAD", file] = [refusal] * 20
    with pytest.raises(UserError, match=message):
        backbones.load(NAME)


def test_shards_are_named(hub, tmp_path):
    hub.commits[FIRST] = {CONFIG: FILES[CONFIG], "model.safetensors.index.json": b"{}"}
    for backbone in NAME, folder_with(tmp_path, hub.commits[FIRST]):
        with pytest.raises(UserError, match="are in shards"):
            backbones.load(backbone)
