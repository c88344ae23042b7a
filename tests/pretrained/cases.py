"""The models and images on which `transformers` and `timm` were recorded. It needs no JAX."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

FOLDER = Path(__file__).parent
_TINY = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 14,
    "image_size": 70,
}
_TOWER = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
}
RANDOM = {
    "dinov2": _TINY | {"model_type": "dinov2"},
    "swiglu": _TINY | {"model_type": "dinov2", "use_swiglu_ffn": True},
    "registers": _TINY | {"model_type": "dinov2_with_registers", "num_register_tokens": 3},
    "resnet18": {"architecture": "resnet18"},
    "siglip": {
        "model_type": "siglip",
        "vision_config": _TOWER | {"patch_size": 14, "image_size": 70},
        "text_config": _TOWER | {"vocab_size": 12, "max_position_embeddings": 8},
    },
}
SIGLIP = "google/siglip-base-patch16-224"
PUBLISHED = (
    "facebook/dinov2-small",
    "facebook/dinov2-with-registers-small",
    "timm/resnet18.a1_in1k",
    SIGLIP,
)
PROMPTS = "{}", "a photo of {}", "a photo of a {}"
CLASS_NAMES = "Sea_Lion", " T-shirt/top <b>", "CAFÉ 猫 (2)", "sea " * 70
WORDS = "<unk>", "</s>", "a", "photo", "of", "sea", "lion", "tshirttop", "b", "café", "猫", "2"
"""The tiny SigLIP's vocabulary."""


def images():
    """In [-1, 1]. The tiny models' position embeddings shrink down them, and stretch across."""
    return np.random.RandomState(0).uniform(-1, 1, (2, 45, 98, 3)).astype(np.float32)


def random_arrays(case, shapes=None):
    shapes = shapes or json.loads((FOLDER / "shapes.json").read_text())[case]
    random, arrays = np.random.RandomState(0), {}
    for name, shape in sorted(shapes.items()):
        if len(shape) == 1 and not name.endswith(("bias", "mean")):
            values = random.uniform(0.5, 1.5, shape)
        else:
            fan_in = np.prod(shape[1:]) if name.endswith("weight") else 4
            values = random.uniform(-1, 1, shape) * (3 / fan_in) ** 0.5
        arrays[name] = np.asarray(values, np.float32)
    return arrays


def write_siglip(folder):
    """The tiny SigLIP, as the files of a model on the Hub."""
    text, end = (
        {"Sequence": {"id": "A", "type_id": 0}},
        {"SpecialToken": {"id": "</s>", "type_id": 0}},
    )
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"},
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [text, end],
            "pair": [text, end],
            "special_tokens": {"</s>": {"id": "</s>", "ids": [1], "tokens": ["</s>"]}},
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text('{"pad_token": "</s>"}')
    (folder / "config.json").write_text(json.dumps(RANDOM["siglip"]))
    save_file(random_arrays("siglip"), folder / "model.safetensors")


def excerpt(layers):
    """About 200 values from each of a middle and the last layer's class and patch tokens."""
    parts = [
        np.ravel(part) for layer in (layers[len(layers) // 2 - 1], layers[-1]) for part in layer
    ]
    return np.concatenate([part[:: len(part) // 200 | 1] for part in parts])
