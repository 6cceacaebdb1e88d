"""8-bit checkpoints. Rounding is idempotent, and keeps to rows and blocks that vLLM keeps whole."""

import math

import torch

FORMATS = ("fp8-block", "fp8-tensor", "int8")
PARTLY_INT8 = "int8-but-gdn"  # as in checkpoints that leave all of Gated DeltaNet in 16 bits
_BLOCK = 128
_FP8_PEAK = 448


def is_quantised(name, kind):
    """As in Qwen's checkpoints. `--quantization fp8` also takes GDN's small projection."""
    if kind == PARTLY_INT8 and "linear_attn" in name:
        return False
    small = any(f"in_proj_{letters}." in name for letters in ("ba", "b", "a"))
    return "_proj" in name and "visual" not in name and (kind == "fp8-tensor" or not small)


def _quantise(weight, kind):
    """The values, and the scales spread to the weight's shape."""
    n, k = weight.shape
    if kind.startswith("int8"):
        scales = (weight.abs().amax(1, keepdim=True) / 127).expand(n, k)
        return (weight / scales).round().to(torch.int8), scales
    if kind == "fp8-block":
        peaks = weight.abs().view(n // _BLOCK, _BLOCK, -1, _BLOCK).amax((1, 3), keepdim=True)
        scales = (peaks / _FP8_PEAK).expand(-1, _BLOCK, -1, _BLOCK).reshape(n, k)
        return (weight / scales).to(torch.float8_e4m3fn), scales
    # A power of two that every part of a merged weight reaches, so vLLM finds it again in bf16.
    scales = torch.full_like(weight, 2.0 ** round(math.log2(4 * k**-0.5 / _FP8_PEAK)))
    values = (weight / scales).clamp(-_FP8_PEAK, _FP8_PEAK)
    values[0, 0] = _FP8_PEAK
    return values.to(torch.float8_e4m3fn), scales


def rounded(weight, kind):
    values, scales = _quantise(weight.flatten(0, -2), kind)  # experts' weights lie in one tensor
    return (values.float() * scales).view_as(weight)


def stored(name, weight, kind):
    if kind == "fp8-tensor" or not is_quantised(name, kind):
        return {}
    values, scales = _quantise(weight, kind)
    if kind.startswith("int8"):
        return {name: values, f"{name}_scale": scales[:, :1].contiguous()}
    return {name: values, f"{name}_scale_inv": scales[::_BLOCK, ::_BLOCK].contiguous()}


def config(kind, names):
    left = [name.removesuffix(".weight") for name in names if not is_quantised(name, kind)]
    left = [name for name in left if "proj" in name or "fc" in name or "qkv" in name] + ["lm_head"]
    if kind == "fp8-block":
        found = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}
        found |= {"weight_block_size": [_BLOCK, _BLOCK], "modules_to_not_convert": left}
    elif kind.startswith("int8"):
        eight_bits = {"num_bits": 8, "type": "int", "symmetric": True}
        group = {
            "targets": ["Linear"],
            "weights": eight_bits | {"strategy": "channel", "dynamic": False},
            "input_activations": eight_bits | {"strategy": "token", "dynamic": True},
        }
        found = {"quant_method": "compressed-tensors", "format": "int-quantized", "ignore": left}
        found |= {"config_groups": {"group_0": group}, "quantization_status": "compressed"}
    else:
        return {}
    return {"quantization_config": found}
