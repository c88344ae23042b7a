"""Pretrained weights, from the Hugging Face Hub, a folder or an ONNX file."""

import contextlib
import hashlib
import importlib.util
import json
import string
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import safetensors
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from bda_jax.interfaces import Params
from bda_jax.nets import pretrained, siglip
from bda_jax.nets.tokens import PixelStatistics
from launch.runtime.console import UserError, notice
from launch.runtime.model_files import MissingFile, explained, find, folder_of, onnx_file_of, sha256

if TYPE_CHECKING:
    from launch.runtime.onnx_backbone.graph import Graph
    from launch.runtime.onnx_backbone.network import Network

_PROMPTS = "{}", "a photo of {}", "a photo of a {}"


class Pin(NamedTuple):
    """What a run records of its backbone, to fetch it again and to refuse any other."""

    backbone: str
    sha256: str
    config_sha256: str
    """Of config.json's values and the pixels' mean and deviation, however the files are spaced."""
    revision: str
    """The Hub's commit, or "" for a folder or a file."""


def canonical(backbone: str) -> str:
    """A spelling of `backbone` that means the same from any folder."""
    return str(folder_of(backbone) or backbone)


def _commit(backbone: str, revision: str) -> str:
    """Every file is taken from this one commit, though a branch moves between two downloads."""
    return "" if folder_of(backbone) else find(backbone, "config.json", revision).parent.name


def locate(backbone: str, revision: str = "") -> list[Path]:
    """The model's config.json and model.safetensors. Cached files need no network."""
    commit = _commit(backbone, revision)
    config = find(backbone, "config.json", commit)
    with explained(backbone):  # Before the weights, which may be a long download.
        pretrained.family(_json(backbone, "config.json", commit))
    try:
        return [config, find(backbone, "model.safetensors", commit)]
    except MissingFile as missing:
        try:
            find(backbone, "model.safetensors.index.json", commit)
        except UserError:
            raise missing from None
    raise UserError(
        f"The weights of {backbone} are in shards. Join them into one model.safetensors, in a "
        "folder with its JSON files, and give that as config.backbone."
    )


def digest(backbone: str, revision: str = "") -> str:
    """The SHA-256 of the weights' file, which the Hub also shows."""
    return sha256(locate(backbone, revision)[1])


def pin(backbone: str, revision: str = "") -> Pin:
    """The backbone as it is now, or as it was at `revision`."""
    if path := onnx_file_of(backbone):
        return Pin(str(path), _graph(path).digest(), "", "")
    commit = _commit(backbone, revision)
    weights = digest(backbone, commit)
    with explained(backbone):
        config, preprocessor = _configs(backbone, commit)
        text = json.dumps(
            [config, pretrained.pixel_statistics(config, preprocessor)], sort_keys=True
        )
    return Pin(canonical(backbone), weights, hashlib.sha256(text.encode()).hexdigest(), commit)


def load(
    backbone: str, dtype: DTypeLike | None = None, revision: str = ""
) -> tuple[nn.Module, Params]:
    """The module and its variables, as `nets.load_pretrained` gives them but in NumPy arrays."""
    commit = _commit(backbone, revision)
    with explained(backbone):
        arrays = _arrays(locate(backbone, commit)[1], of_text=False)
        config, preprocessor = _configs(backbone, commit)
        return pretrained.on_host(config, arrays, dtype, preprocessor)


def _graph(path: Path) -> "Graph":
    if not path.is_file():
        raise UserError(
            f"There is no backbone at {path}. If a run's file has moved, put it back, or repeat "
            "the training command with the new path as config.backbone."
        )
    if not all(map(importlib.util.find_spec, ["onnx", "onnxruntime"])):
        raise UserError(
            'An ONNX backbone needs the "onnx" extra, which is the packages onnx and onnxruntime. '
            "For an NVIDIA GPU, install onnxruntime-gpu in the place of the second."
        )
    from launch.runtime.onnx_backbone import graph

    with explained(str(path)):
        return graph.read(path)


def onnx_network(
    pin: Pin, statistics: PixelStatistics | None, outputs: str, side: int
) -> "Network":
    """The network of an ONNX file, as `onnx_backbone.network.tried` finds it."""
    graph = _graph(Path(pin.backbone))
    from launch.runtime.onnx_backbone import network

    with explained(pin.backbone):
        return network.tried(graph, pin.sha256, statistics, outputs, side)


def class_directions(
    backbone: str, class_names: Sequence[str], revision: str = ""
) -> Float[np.ndarray, "K E"]:
    """`siglip.image_embeddings(...) @ directions.T` are the zero-shot logits, up to a constant.

    A class's direction is that of its mean embedding over a few prompts.
    """
    commit = _commit(backbone, revision)
    texts = [prompt.format(name.replace("_", " ")) for name in class_names for prompt in _PROMPTS]
    with explained(backbone):
        config = _json(backbone, "config.json", commit)
        if config.get("model_type") != "siglip":
            raise ValueError("class names need SigLIP, such as google/siglip-base-patch16-224")
        arrays = _arrays(locate(backbone, commit)[1], of_text=True)
        module, variables, scale = siglip.text_tower(config, arrays)
        ids = _token_ids(backbone, commit, texts, module.length)
    embed, variables = jax.jit(module.apply), jax.device_put(variables)
    sums = np.array([embed(variables, x) for x in np.split(ids, len(class_names))]).sum(axis=1)
    return scale * sums / np.linalg.norm(sums, axis=1, keepdims=True)


def _arrays(weights: Path, *, of_text: bool) -> dict[str, np.ndarray]:
    """The arrays of a text tower, or all the others. The rest are not read."""
    with safetensors.safe_open(weights, "numpy") as file:
        names = [x for x in file.keys() if x.startswith(siglip.TEXT_PREFIXES) == of_text]  # noqa: SIM118
        return {name: np.asarray(file.get_tensor(name), np.float32) for name in names}


def _json(backbone: str, file: str, commit: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(values := json.loads(find(backbone, file, commit).read_bytes()), dict):
            return values
    raise ValueError(f"its {file} is not a JSON object")


def _configs(backbone: str, commit: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """config.json, and preprocessor_config.json if there is one. timm's models have none."""
    config = _json(backbone, "config.json", commit)
    try:
        if "model_type" in config:
            return config, _json(backbone, "preprocessor_config.json", commit)
    except MissingFile:
        pass
    except UserError:  # A cache that holds only the weights and config.json still works offline.
        notice(
            f"Cannot fetch preprocessor_config.json of {backbone}, so pixels are normalised as "
            "is usual for its family."
        )
    return config, {}


def _token_ids(
    backbone: str, commit: str, texts: Sequence[str], length: int
) -> Int[np.ndarray, "N T"]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(json.dumps(_json(backbone, "tokenizer.json", commit)))
    padding = _json(backbone, "tokenizer_config.json", commit)["pad_token"]
    tokenizer.enable_padding(pad_id=tokenizer.token_to_id(padding), length=length)
    tokenizer.enable_truncation(length)
    # As SigLIP was trained. Its tokenizer.json alone would keep /, < and >.
    cleaned = [text.lower().translate(str.maketrans("", "", string.punctuation)) for text in texts]
    return np.array([tokenizer.encode(text).ids for text in cleaned])
