"""Writes recorded.npz and shapes.json: `python -m tests.pretrained.record [CASE ...]`.

Run it where PyTorch, transformers, sentencepiece and timm are installed. The saved values are those
of torch 2.13.0, transformers 5.27.1 and timm 1.0.32.
"""

import json
import sys
import tempfile

import numpy as np
import torch
from safetensors.numpy import load_file, save_file
from torch.nn.functional import interpolate, normalize
from transformers import AutoConfig, AutoModel, AutoTokenizer

from tests.pretrained import cases

PIXELS = ((cases.images() + 1) / 2 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
INPUTS = torch.tensor(PIXELS, dtype=torch.float32).permute(0, 3, 1, 2)


def dinov2_layers(model):
    states = model.eval()(INPUTS, output_hidden_states=True).hidden_states[1:]
    first_patch = 1 + getattr(model.config, "num_register_tokens", 0)
    return [(x[:, 0], x[:, first_patch:]) for x in map(model.layernorm, states)]


def resnet_layers(model):
    stages = model.eval().forward_intermediates(INPUTS, intermediates_only=True)[1:]
    return [(x.mean((2, 3)), x.permute(0, 2, 3, 1)) for x in stages]


def tiny_ids(texts):
    """SigLIP's own cleaning of a text, and then a token for each word."""
    tokenizer = AutoTokenizer.from_pretrained(cases.SIGLIP)
    words = (tokenizer.canonicalize_text(text).lower().split()[:7] for text in texts)
    return torch.tensor([[*map(cases.WORDS.index, x), *[1] * (8 - len(x))] for x in words])


def siglip_values(case, model):
    """In float64, so that PyTorch's own rounding is no part of a difference."""
    vision = model.double().eval().vision_model
    pixels = torch.tensor(cases.images()).double().permute(0, 3, 1, 2)
    out = vision(pixels, interpolate_pos_encoding=True, output_hidden_states=True)
    layers = [(x.mean(1), x) for x in map(vision.post_layernorm, out.hidden_states[1:])]
    layers[-1] = out.pooler_output, out.last_hidden_state

    # The preprocessor's resampling, without its rounding to bytes.
    side = model.config.vision_config.image_size
    squashed = interpolate(pixels, (side, side), mode="bicubic", antialias=True).clamp(-1, 1)
    texts = [p.format(name.replace("_", " ")) for name in cases.CLASS_NAMES for p in cases.PROMPTS]
    if case in cases.RANDOM:
        ids = tiny_ids(texts)
    else:
        options = {"padding": "max_length", "truncation": True, "return_tensors": "pt"}
        ids = AutoTokenizer.from_pretrained(case)(texts, **options).input_ids
    out = model(ids, squashed)
    means = out.text_embeds.unflatten(0, (-1, len(cases.PROMPTS))).mean(1)
    return {
        case: cases.excerpt(layers),
        f"{case} embeddings": out.image_embeds,
        f"{case} directions": model.logit_scale.exp() * normalize(means),
    }


def timm_model(case, shapes):
    import timm

    if case in cases.PUBLISHED:
        return timm.create_model(f"hf_hub:{case}", pretrained=True)
    model = timm.create_model(case)
    shapes[case] = {name: x.shape for name, x in model.state_dict().items()}
    arrays = cases.random_arrays(case, shapes[case])
    model.load_state_dict({name: torch.tensor(x) for name, x in arrays.items()})
    return model


def transformers_model(case, shapes):
    if case in cases.PUBLISHED:
        return AutoModel.from_pretrained(case)
    # Through files, whose names are the published ones whatever a version calls its layers.
    with tempfile.TemporaryDirectory() as folder:
        AutoModel.from_config(AutoConfig.for_model(**cases.RANDOM[case])).save_pretrained(folder)
        file = f"{folder}/model.safetensors"
        shapes[case] = {name: x.shape for name, x in load_file(file).items()}
        save_file(cases.random_arrays(case, shapes[case]), file)
        return AutoModel.from_pretrained(folder)


def main(chosen):
    values = dict(np.load(cases.FOLDER / "recorded.npz"))
    shapes = json.loads((cases.FOLDER / "shapes.json").read_text())
    for case in chosen or (*cases.RANDOM, *cases.PUBLISHED):
        if "resnet" in case:
            values[case] = cases.excerpt(resnet_layers(timm_model(case, shapes)))
        elif "siglip" in case:
            values |= siglip_values(case, transformers_model(case, shapes))
        else:
            values[case] = cases.excerpt(dinov2_layers(transformers_model(case, shapes)))
    np.savez(cases.FOLDER / "recorded.npz", **values)
    (cases.FOLDER / "shapes.json").write_text(json.dumps(shapes) + "\n")


if __name__ == "__main__":
    with torch.no_grad():
        main(sys.argv[1:])
