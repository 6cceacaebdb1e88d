"""A model folder with Qwen3.5's architecture and no weights. Its tokenizer reads `t123` as 123."""

import json

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.plugin import quantised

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
QWEN_35B_A3B = QWEN_27B | {
    "num_hidden_layers": 40,
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 32,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
SHAPES = {"27b": QWEN_27B, "35b-a3b": QWEN_35B_A3B}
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
    family, title = ("qwen3_5_moe", "Moe") if "num_experts" in shape else ("qwen3_5", "")
    text = {"model_type": f"{family}_text", "dtype": dtype, "mamba_ssm_dtype": "float32", **shape}
    text |= {"layer_types": layer_types(shape), "rope_parameters": rope, "eos_token_id": 0}
    text |= {"mtp_num_hidden_layers": 1}
    config = {"architectures": [f"Qwen3_5{title}ForConditionalGeneration"], "model_type": family}
    for token, name in enumerate(["vision_start", "vision_end", "image", "video"], 1):
        config[f"{name}_token_id"] = token
    config |= {"text_config": text, "tie_word_embeddings": False, **more}
    (folder / "config.json").write_text(json.dumps(config, indent=1))


def write_checkpoint(folder, shape, *, kind):
    """One that vLLM loads with that kind of weights. `fp8-tensor` also needs --quantization fp8."""
    layers = [f"model.language_model.layers.{at}" for at in range(shape["num_hidden_layers"])]
    small = [f"{layer}.linear_attn.in_proj_{each}.weight" for layer in layers for each in "ab"]
    write_model(folder, shape, **quantised.config(kind, [*small, "mtp.fc.weight"]))
