"""The real TFDS builders, on made-up files in the official formats."""

import contextlib
import errno
import fcntl
import gzip
import hashlib
import http.server
import importlib.util
import io
import os
import signal
import socket
import subprocess
import sys
import tarfile
import threading
from functools import partial

import filelock
import numpy as np
import pytest
import requests

from launch import fetch
from launch.data import further, sources
from launch.data import tfds as fetching
from launch.runtime.console import UserError
from tests.commands import running
from tests.commands.test_data import idx_bytes, load

# `make test` does not install TensorFlow. .ci/run does, and runs these.
pytestmark = pytest.mark.slow
tfds = pytest.importorskip("tensorflow_datasets")
mnist = importlib.import_module("tensorflow_datasets.image_classification.mnist")
tfds_worker = importlib.import_module("launch.data.tfds_worker")

COUNTS = {"train": 10, "test": 5}
IN_A_PROCESS = fetching._run_worker


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BDA_JAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    # The worker runs here, where it sees the made-up builders. What it changes is put back.
    monkeypatch.setattr(fetching, "_run_worker", tfds_worker.make)
    monkeypatch.setattr(requests.Session, "get", requests.Session.get)
    monkeypatch.setattr(mnist, "_TRAIN_EXAMPLES", COUNTS["train"])
    monkeypatch.setattr(mnist, "_TEST_EXAMPLES", COUNTS["test"])
    return tmp_path / "cache"


def made_up(shape):
    """Image n has the label n."""
    random = np.random.default_rng(0)
    return {split: random.integers(0, 256, (n, *shape), np.uint8) for split, n in COUNTS.items()}


def mnist_files(images):
    files = {}
    for split, prefix in ("train", "train"), ("test", "t10k"):
        files[f"{prefix}-images-idx3-ubyte.gz"] = idx_bytes(images[split][..., 0])
        files[f"{prefix}-labels-idx1-ubyte.gz"] = idx_bytes(np.arange(COUNTS[split]))
    return {name: gzip.compress(content) for name, content in files.items()}


def cifar_files(images, classes):
    def records(split):
        coarse = [19] if classes == 100 else []
        return [
            bytes([*coarse, label]) + image.transpose(2, 0, 1).tobytes()
            for label, image in enumerate(images[split])
        ]

    def names(count):
        return "\n".join(f"class {number}" for number in range(count)).encode()

    train, test = records("train"), b"".join(records("test"))
    if classes == 10:
        folder = "cifar-10-batches-bin"
        members = {f"data_batch_{n + 1}.bin": b"".join(train[n::5]) for n in range(5)}
        members |= {"test_batch.bin": test, "batches.meta.txt": names(10)}
    else:
        folder = "cifar-100-binary"
        members = {"train.bin": b"".join(train), "test.bin": test}
        members |= {"coarse_label_names.txt": names(20), "fine_label_names.txt": names(100)}
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(f"{folder}/{name}")
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return {f"cifar-{classes}-binary.tar.gz": buffer.getvalue()}


def publish(monkeypatch, name, files, folder, base_url=None):
    """Put `files` in `folder`, and make the builder expect them."""
    builder = tfds.builder_cls(name)
    infos = {}
    folder.mkdir(parents=True)
    for url, info in builder.url_infos.items():
        content = files[info.filename]
        (folder / info.filename).write_bytes(content)
        infos[base_url + info.filename if base_url else url] = type(info)(
            type(info.size)(len(content)), hashlib.sha256(content).hexdigest(), info.filename
        )
    monkeypatch.setattr(builder, "url_infos", infos)
    if base_url:
        monkeypatch.setattr(builder, "URL", base_url)


def assert_reads(name, images):
    source = sources.read(name)
    for split, expected in images.items():
        raw = source.splits[split]
        np.testing.assert_array_equal(raw.images[np.argsort(raw.labels)], expected)
    return source


@pytest.mark.parametrize(
    ("name", "shape", "files", "last_class"),
    [
        ("mnist", (28, 28, 1), mnist_files, "9"),
        ("fashion_mnist", (28, 28, 1), mnist_files, "Ankle boot"),
        ("cifar10", (32, 32, 3), partial(cifar_files, classes=10), "class 9"),
        ("cifar100", (32, 32, 3), partial(cifar_files, classes=100), "class 99"),
    ],
)
def test_the_real_builders(monkeypatch, cache, name, shape, files, last_class):
    images = made_up(shape)
    publish(monkeypatch, name, files(images), cache / "tfds" / "downloads" / "manual")
    assert assert_reads(name, images).class_names[-1] == last_class


IMAGES = made_up((28, 28, 1))


class Site(http.server.BaseHTTPRequestHandler):
    """Serves MNIST's files. The server's `faults` say what goes wrong with each request for one."""

    def do_GET(self):
        content = self.server.files[self.path[1:]]
        spoilt = self.path[1:] == self.server.probed and self.server.faults
        fault = self.server.faults.pop(0) if spoilt else None
        self.send_response(fault if isinstance(fault, int) else 200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if fault in ("drop", "stall"):
            self.wfile.write(content[:9])
            if fault == "stall":
                self.server.stalled.set()
                with contextlib.suppress(ConnectionError):
                    self.rfile.read(1)  # Until the client hangs up.
                self.server.hung_up.set()
        else:
            self.wfile.write(content[::-1] if fault == "corrupt" else content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def site(monkeypatch, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        server.files, server.faults = mnist_files(IMAGES), []
        server.stalled, server.hung_up = threading.Event(), threading.Event()
        url = f"http://127.0.0.1:{server.server_port}/"
        publish(monkeypatch, "mnist", server.files, tmp_path / "site", url)
        server.probed = next(iter(mnist.MNIST.url_infos.values())).filename
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_fetch_downloads_once_despite_a_busy_server(site, monkeypatch, capsys):
    site.faults = [503]
    fetch.main(["--data=mnist"])
    assert "mnist is ready: 10 train, 5 test images" in capsys.readouterr().out
    monkeypatch.delattr(tfds, "builder")
    assert_reads("mnist", IMAGES)


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        ([404], "Cannot download mnist.*404"),
        ([None, 404], "could not prepare mnist.*404"),
        ([None, "drop"], "could not prepare mnist.*IncompleteRead"),
        ([None, "stall"], "could not prepare mnist.*timed out"),
        ([None, "corrupt"], "could not prepare mnist.*wrong checksum"),
    ],
)
def test_a_failed_download_gives_its_cause_and_can_be_repeated(site, monkeypatch, faults, message):
    site.faults = list(faults)
    with monkeypatch.context() as patch, pytest.raises(UserError, match=message) as error:
        patch.setattr(tfds_worker, "_STALL_SECONDS", 2 if "stall" in faults else 60)
        sources.read("mnist")
    assert str(error.value).count("\n") <= 1
    assert_reads("mnist", IMAGES)


@pytest.mark.parametrize("size", [1000, 8000])
def test_a_full_disk_is_named_and_leaves_nothing_broken(site, capsys, size):
    # `capsys` keeps the output in memory, where the limit does not apply.
    with pytest.raises(UserError, match="File too large"), running.files_limited_to(size):
        sources.read("mnist")
    assert_reads("mnist", IMAGES)


FETCH = """
import signal
from launch import fetch
from launch.runtime import command

signal.signal(signal.SIGINT, signal.default_int_handler)
command.run(fetch.main)
"""
FROM_SITE = """
import sys
if "launch.data.tfds_worker" in sys.orig_argv:
    from tensorflow_datasets.image_classification import mnist
    url = mnist.MNIST.URL = {url!r}
    mnist.MNIST.url_infos = {{url + info.filename: info for info in mnist.MNIST.url_infos.values()}}
    mnist._TRAIN_EXAMPLES, mnist._TEST_EXAMPLES = 10, 5
    for info in mnist.MNIST.url_infos.values():
        size, checksum = {checksums!r}[info.filename]
        vars(info).update(size=type(info.size)(size), checksum=checksum)
"""


@pytest.fixture
def startup(site, tmp_path):
    """A folder whose sitecustomize.py points a worker's process at the site."""
    checksums = {name: (len(x), hashlib.sha256(x).hexdigest()) for name, x in site.files.items()}
    (folder := tmp_path / "startup").mkdir()
    (folder / "sitecustomize.py").write_text(
        FROM_SITE.format(url=mnist.MNIST.URL, checksums=checksums)
    )
    return folder


def test_a_workers_process_gives_its_error_or_the_data(site, startup, monkeypatch):
    monkeypatch.setattr(fetching, "_run_worker", IN_A_PROCESS)
    monkeypatch.syspath_prepend(startup)
    site.faults = [None, 404]
    with pytest.raises(UserError, match=r"^TFDS could not prepare mnist.*404"):
        sources.read("mnist")
    assert_reads("mnist", IMAGES)


def test_ctrl_c_ends_a_download_with_the_usual_status(site, startup):
    site.faults = [None, "stall"]
    process = subprocess.Popen(
        [sys.executable, "-c", FETCH, "--data=mnist"],
        cwd=running.ROOT,
        # JAX would fail on its first use of this platform.
        env=os.environ | {"JAX_PLATFORMS": "absent", "PYTHONPATH": str(startup)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        assert site.stalled.wait(300)
        process.send_signal(signal.SIGINT)
        assert site.hung_up.wait(tfds_worker._STALL_SECONDS / 2)
        assert running.finish(process, 130)[0] == ""
    finally:
        process.kill()


def test_the_check_trusts_the_certificates_that_tfds_does(monkeypatch, tmp_path):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "company.pem"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"https://127.0.0.1:{server.getsockname()[1]}/"
        with pytest.raises(OSError, match=r"company\.pem"):
            tfds_worker._probe(url)


def test_the_worker_is_kept_off_the_gpus(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "sitecustomize.py").write_text(
        "import os; print(os.environ['CUDA_VISIBLE_DEVICES'], flush=True); os._exit(1)"
    )
    with pytest.raises(UserError, match=r"^-1$"):
        IN_A_PROCESS("absent")


def test_without_array_record_the_order_is_the_same(site, monkeypatch, cache):
    expected = load("mnist").description
    monkeypatch.setenv("BDA_JAX_CACHE", str(cache / "other"))
    monkeypatch.setitem(sys.modules, "array_record", None)
    assert load("mnist").description == expected
    assert list(cache.glob("other/tfds/mnist/*/*.parquet*"))


@pytest.mark.parametrize("file_format", ["array_record", "parquet"])
def test_a_prepared_folder_opens_without_a_download(site, cache, file_format):
    pytest.importorskip(file_format.replace("parquet", "pyarrow"))
    builder = tfds.builder("mnist", data_dir=cache / "tfds", file_format=file_format)
    config = tfds.download.DownloadConfig(try_download_gcs=False)
    builder.download_and_prepare(download_config=config)
    site.faults = [404]
    assert_reads("mnist", IMAGES)


def test_a_read_only_cache_serves_what_it_has(site, monkeypatch, cache, capsys):
    @contextlib.contextmanager
    def read_only():
        # Permissions would not stop root.
        with monkeypatch.context() as patch, running.files_limited_to(0):
            patch.setattr(os, "access", lambda path, mode: False)
            patch.delattr(filelock, "FileLock")
            yield

    with pytest.raises(UserError, match=r"cannot be written.*BDA_JAX_CACHE"), read_only():
        sources.read("mnist")
    sources.read("mnist")
    with read_only():
        source = sources.read("mnist")
    assert len(source.splits["train"].images) == 10
    (cache / "arrays" / "mnist.npz").write_bytes(b"PK\3\4")
    with pytest.raises(UserError, match=r"mnist.npz is damaged. Delete it"):
        sources.read("mnist")


def test_waiting_for_another_job_ends(site, monkeypatch, cache, capsys):
    monkeypatch.setattr(tfds_worker, "_LOCK_SECONDS", 0.1)
    with filelock.FileLock(cache / "arrays" / "mnist.lock"):
        with pytest.raises(UserError, match=r"Another job still holds .*mnist.lock"):
            sources.read("mnist")
        assert "Waiting for another job" in capsys.readouterr().err


def test_a_killed_jobs_lock_file_blocks_nothing_where_flock_is_missing(site, monkeypatch, cache):
    def flock(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(tfds_worker, "_LOCK_SECONDS", 0.1)
    (cache / "arrays").mkdir(parents=True)
    (cache / "arrays" / "mnist.lock").write_text("1\nanother-node\n")
    assert_reads("mnist", IMAGES)


@pytest.mark.parametrize("silent", [False, True])
def test_without_a_network_it_says_how_to_give_local_data(monkeypatch, tmp_path, silent):
    monkeypatch.setattr(tfds_worker, "_PROBE_SECONDS", 0.3)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if silent:
            server.listen()
        url = f"http://127.0.0.1:{server.getsockname()[1]}/"
        publish(monkeypatch, "mnist", mnist_files(made_up((28, 28, 1))), tmp_path / "site", url)
        with pytest.raises(UserError, match=r"Cannot download mnist.*--config.data=FILE.npz"):
            sources.read("mnist")


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(UserError, match="Did you mean fashion_mnist"):
        sources.read("fashon_mnist")


def test_without_tensorflow_it_names_the_extra(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"\[tfds\]"):
        IN_A_PROCESS("absent")


def define(monkeypatch, features, examples, paired=None):
    """Serve a builder of our own, which downloads nothing, under a known name."""

    class Own(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features), supervised_keys=paired
            )

        def _split_generators(self, downloads):
            return {split: self._generate_examples(split) for split in examples}

        def _generate_examples(self, split):
            return enumerate(examples[split])

    monkeypatch.setattr(tfds, "builder", lambda name, **options: Own(**options))
    return "beans"


def test_other_sizes_splits_and_features(monkeypatch, capsys):
    def flat(count, labelled=True):
        """The image of class k has the level 50 k, and a size of its own."""
        return [
            {
                "photo": np.full((40 + n, 64, 3), (50 * (n % 3), 12 * n, count), np.uint8),
                "kind": n % 3 if labelled else -1,
                "file": f"{n}.png",
            }
            for n in range(count)
        ]

    features = {
        "photo": tfds.features.Image(),
        "kind": tfds.features.ClassLabel(names=["crane", "owl", "wren"]),
        "file": tfds.features.Text(),
    }
    examples = {"train": flat(15), "valid": flat(3), "test": flat(4, False), "extra": flat(1)}
    name = define(monkeypatch, features, examples)
    data = load(name)
    assert data.description.class_names == ("crane", "owl", "wren")
    assert data.description.image_shape == (24, 32, 3)
    assert [len(split.labels) for split in data[:3]] == [12, 3, 3]
    for images, labels in (part.split for part in data[:3]):
        assert (images[..., 0] == 50 * labels[:, None, None]).all()
    said = capsys.readouterr().err
    assert "split(s) extra" in said and "not using 4 images without a label" in said

    monkeypatch.delattr(tfds, "builder")
    ids, images = further.unlabelled(name, data.description)
    assert ids == ["0", "1", "2", "3"]
    assert sorted(images[:, 0, 0, 0]) == [0, 0, 50, 100]


@pytest.mark.parametrize(
    ("labels", "message"),
    [((), "not one of images and class"), ("ab", "which of a, b is the label")],
)
def test_a_set_without_one_label_is_refused(monkeypatch, labels, message):
    features = {key: tfds.features.ClassLabel(num_classes=2) for key in labels}
    with pytest.raises(UserError, match=message):
        load(define(monkeypatch, features | {"image": tfds.features.Image()}, {}))


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        (["all"], {"train": "all"}),
        (["test"], {"test": "test"}),
        (["train_clean", "train", "test2", "test", "extra"], {"train": "train", "test": "test"}),
    ],
)
def test_split_names(names, chosen):
    assert tfds_worker.choose_splits(names) == chosen
