"""A small vision tower with random weights, one picture, and where the picture's tokens lie."""

import json

import numpy as np
import torch
import transformers
from PIL import Image

START, END, PAD = 1, 2, 3  # of `benchmarks.kernels.model`'s tokenizer
PLACEHOLDER = [START, PAD, END]
_ROWS, _COLUMNS = 3, 5  # of tokens, each 32 pixels wide
_PATCHES = {"patch_size": 16, "temporal_patch_size": 2}
_PROCESSOR = _PATCHES | {"merge_size": 2, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_PROCESSOR |= {"size": {"shortest_edge": 32 * 32, "longest_edge": 256 * 256}}


def picture():
    pixels = np.random.default_rng(0).integers(256, size=(32 * _ROWS, 32 * _COLUMNS, 3))
    return Image.fromarray(pixels.astype(np.uint8))


def tower_shape(width):
    shape = {"depth": 1, "hidden_size": 128, "intermediate_size": 128, "num_heads": 2}
    shape |= {"out_hidden_size": width, "num_position_embeddings": 64, "spatial_merge_size": 2}
    return shape | _PATCHES | {"deepstack_visual_indexes": []}


def make_tower(width):
    """Qwen3.5's is Qwen3-VL's, without its deep stack."""
    from transformers.models.qwen3_vl import configuration_qwen3_vl, modeling_qwen3_vl

    config = configuration_qwen3_vl.Qwen3VLVisionConfig(**tower_shape(width))
    return modeling_qwen3_vl.Qwen3VLVisionModel(config).eval()


def write_processor(folder):
    common = _PROCESSOR | {"processor_class": "Qwen3VLProcessor"}
    for name, kind in [
        ("preprocessor", {"image_processor_type": "Qwen2VLImageProcessorFast"}),
        ("video_preprocessor", {"video_processor_type": "Qwen3VLVideoProcessor"}),
    ]:
        (folder / f"{name}_config.json").write_text(json.dumps(common | kind))
    if transformers.__version__.startswith("4."):  # its processor insists on this class
        path = folder / "tokenizer_config.json"
        settings = json.loads(path.read_text())
        settings |= dict.fromkeys(["unk_token", "pad_token"], settings["eos_token"])
        path.write_text(json.dumps(settings | {"tokenizer_class": "Qwen2TokenizerFast"}))


def embed(tower, folder):
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    inputs = processor(images=picture(), return_tensors="pt").to(tower.device)
    seen = tower(inputs["pixel_values"], grid_thw=inputs["image_grid_thw"])
    return seen[0] if isinstance(seen, tuple) else seen.pooler_output  # transformers 4, or 5


def positions(prompt, length):
    """Time, height and width. Text goes on from just past the picture's largest."""
    places = torch.arange(length).repeat(3, 1)
    if PAD in prompt:
        first, cells = prompt.index(PAD), torch.arange(_ROWS * _COLUMNS)
        grid = torch.stack([0 * cells, cells // _COLUMNS, cells % _COLUMNS])
        places[:, first : first + len(cells)] = first + grid
        places[:, first + len(cells) :] -= len(cells) - max(_ROWS, _COLUMNS)
    return places
