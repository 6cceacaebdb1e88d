"""Triton's interpreter drops a carry as it rounds to FP8, so that 1.97 becomes 1 and not 2."""

import torch


def round_as_a_card_does():
    import triton.language as tl
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def exactly(values, source, target, rounding):
        if target == tl.float8e4nv:
            return torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
        if source == tl.float8e4nv and target == tl.float16:
            return torch.tensor(values).view(torch.float8_e4m3fn).half().numpy()
        return convert(values, source, target, rounding)

    interpreter._convert_float = exactly
