"""Random weights on which a whole model behaves like a trained one.

vLLM's dummy weights do not. In 16 bits no layer moves the logits, and in FP8 a rounding error moves
them so far that no kernel can be checked.
"""

import torch

_EIGHT_BIT_SPREAD = 32  # of an 8-bit weight's values
_INTO_THE_STREAM = ("out_proj", "o_proj", "down_proj", "w2_")


@torch.no_grad()
def randomise(model, *, layers):
    """In place, where the graphs read them. All layers together add as much as the embedding."""
    for module_name, module in model.named_modules():
        own = dict(module.named_parameters(recurse=False))
        for name, weight in own.items():
            is_last = any(each in f"{module_name}.{name}" for each in _INTO_THE_STREAM)
            gain = (2 * layers) ** -0.5 if is_last else 1
            if name == "A_log":
                weight.copy_(torch.linspace(-6, 0, len(weight)))
            elif "scale" in name:
                continue
            elif weight.dim() == 1:
                weight.normal_(float(module_name.endswith("linear_attn.norm")), 0.2)
            elif weight.element_size() > 1:
                weight.normal_(0, 1 if "embed" in module_name else gain * weight.shape[-1] ** -0.5)
            else:
                for part in weight.split(16) if weight.dim() == 3 else [weight]:
                    values = _EIGHT_BIT_SPREAD * torch.randn_like(part, dtype=torch.bfloat16)
                    part.copy_(values.clamp_(-127, 127))
                inputs = weight.shape[-1 if weight.stride(-1) == 1 else -2]
                for scales in (own[each] for each in own if each.startswith(f"{name}_scale")):
                    scales.uniform_(0.5, 1.5).mul_(gain * inputs**-0.5 / _EIGHT_BIT_SPREAD)
