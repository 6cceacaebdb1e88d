"""A model folder with Qwen3.5's architecture and no weights. Its tokenizer reads `t123` as 123."""

import json

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

QWEN_27B = {
    "vocab_size": 248320,
    "num_hidden_layers": 64,
    "full_attention_interval": 4,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 262144,
}
ROTARY = {"rope_theta": 10_000_000, "partial_rotary_factor": 0.25}
_SPECIAL = ["<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]


def layer_types(shape):
    period = shape["full_attention_interval"]
    return [
        "full_attention" if layer % period == period - 1 else "linear_attention"
        for layer in range(shape["num_hidden_layers"])
    ]


def write_tokenizer(folder, size):
    words = _SPECIAL + [f"t{token}" for token in range(len(_SPECIAL), size)]
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, words[-1]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=_SPECIAL[0], additional_special_tokens=_SPECIAL
    ).save_pretrained(folder)


def rotary_sections(shape):
    frequencies = shape["head_dim"] // 8
    return [(frequencies + 2 - axis) // 3 for axis in range(3)]


def write_model(folder, shape=QWEN_27B, dtype="bfloat16", **more):
    write_tokenizer(folder, shape["vocab_size"])
    sections = rotary_sections(shape)
    rope = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": sections, **ROTARY}
    text = {"model_type": "qwen3_5_text", "dtype": dtype, "mamba_ssm_dtype": "float32", **shape}
    text |= {"layer_types": layer_types(shape), "rope_parameters": rope, "eos_token_id": 0}
    text |= {"mtp_num_hidden_layers": 1}
    config = {"architectures": ["Qwen3_5ForConditionalGeneration"], "model_type": "qwen3_5"}
    for token, name in enumerate(["vision_start", "vision_end", "image", "video"], 1):
        config[f"{name}_token_id"] = token
    config |= {"text_config": text, "tie_word_embeddings": False, **more}
    (folder / "config.json").write_text(json.dumps(config, indent=1))
