"""A published model's files, from the Hugging Face Hub, its cache, or a folder."""

import contextlib
import functools
import hashlib
import re
import time
from collections.abc import Iterator
from pathlib import Path

import safetensors

from launch.runtime.console import UserError, notice

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_PATIENCE_SECONDS = 10
_WAITS = 1, 3, 9
_REMEDY = (
    "config.backbone takes a Hugging Face name, such as facebook/dinov2-small, a folder that "
    "holds a model's config.json and model.safetensors, or any image model as a .onnx file."
)


class MissingFile(UserError):
    """The model has no such file."""

    def __init__(self, backbone: str, file: str) -> None:
        super().__init__(f"{backbone} has no {file}. {_REMEDY}")


@contextlib.contextmanager
def explained(backbone: str) -> Iterator[None]:
    """Turn the errors of a model that cannot be read into a `UserError` that names it."""
    try:
        yield
    except KeyError as error:
        raise UserError(f"Cannot use the backbone {backbone}: it has no {error}.") from None
    except (ValueError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot use the backbone {backbone}: {error}.") from None


def version(path: Path) -> tuple[int, ...]:
    """Return what changes whenever the file is written or replaced."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def sha256(path: Path) -> str:
    """Return the digest of the file as it is now. An unchanged one is read once."""
    return _sha256(path, version(path))


@functools.cache
def _sha256(path: Path, version: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def onnx_file_of(backbone: str) -> Path | None:
    """Return the ONNX file that `backbone` names, which may be absent; None for another model."""
    path = Path(backbone).expanduser()
    if path.suffix.lower() != ".onnx" or path.is_dir():
        return None
    # The file may be a link, as in the Hub's cache, and its external data lie beside the link.
    return path.parent.resolve() / path.name


def folder_of(backbone: str) -> Path | None:
    folder = Path(backbone).expanduser()
    return folder.resolve() if backbone and folder.is_dir() else None


def find(backbone: str, file: str, revision: str = "") -> Path:
    """A folder has no revisions. A file of the Hub's lies in a folder named after its commit.

    Cached files need no network. With no revision, that of the cache comes before a newer one.
    """
    if folder := folder_of(backbone):
        if not (folder / file).is_file():
            raise MissingFile(str(folder), file)
        return folder / file
    if onnx_file_of(backbone):
        raise UserError(
            f"{backbone} is an ONNX file, which can only be a frozen config.backbone. Here, give "
            "a Hugging Face name or a folder."
        )
    if not _HUB_NAME.fullmatch(backbone):
        raise UserError(f"There is no backbone at {backbone!r}. {_REMEDY}")
    from huggingface_hub.constants import HF_HUB_CACHE

    # The cache's documented layout spares a pinned run the import of the Hub's client.
    cached = Path(HF_HUB_CACHE, f"models--{backbone.replace('/', '--')}", "snapshots")
    if revision and (cached / revision / file).is_file():
        return cached / revision / file
    try:
        path = _from_hub(backbone, file, revision or None)
    except Exception as error:  # The Hub's client lets its HTTP library's own errors through.
        raise _explained(error, backbone, file, revision) from None
    if path is None:
        raise MissingFile(backbone, file)
    return path


def _from_hub(name: str, file: str, revision: str | None) -> Path | None:
    import huggingface_hub as hub

    if known := hub.try_to_load_from_cache(name, file, revision=revision):
        return Path(known) if isinstance(known, str) else None
    # The download retries a busy Hub, but would also wait minutes for a network that is not there.
    with contextlib.suppress(hub.errors.HfHubHTTPError):
        url = hub.hf_hub_url(name, file, revision=revision)
        hub.get_hf_file_metadata(url, timeout=_PATIENCE_SECONDS)
        notice(f"Downloading {file} of {name}.")
    for seconds in _WAITS:
        try:
            return Path(hub.hf_hub_download(name, file, revision=revision))
        except hub.errors.HfHubHTTPError as error:
            if error.response.status_code != 503:  # From a file's content, it retries only 429.
                raise
        time.sleep(seconds)
    return Path(hub.hf_hub_download(name, file, revision=revision))


def _explained(error: BaseException, name: str, file: str, revision: str) -> UserError:
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError):
        error = error.__cause__ or error
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.GatedRepoError):
        return UserError(
            f"{name} is gated. Ask for access on its page at Hugging Face, and then run "
            "`hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return UserError(f"{name} has no revision {revision or 'main'} on the Hub. {_REMEDY}")
    if isinstance(error, errors.RepositoryNotFoundError):
        return UserError(f"The Hub has no model {name}, or it is private. {_REMEDY}")
    if status == 404:
        return MissingFile(name, file)
    if status in (429, 503):
        return UserError(f"Cannot fetch {name}: the Hub stayed busy (HTTP {status}). Try later.")
    cause = str(error).partition("\n")[0] or type(error).__name__
    return UserError(f"Cannot fetch {name} ({cause}). {_REMEDY}")
