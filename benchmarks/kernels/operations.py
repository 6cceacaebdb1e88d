"""The table of single operations at Qwen3.5-27B's shapes, each beside its peers on the same card.

Usage: python -m benchmarks.kernels.operations [attention] [linear] [gdn] [eight-bit]
"""

import importlib.util
import itertools
import sys
from dataclasses import replace
from functools import partial

import torch
from vllm.platforms import current_platform

from everytoken_engine import compat
from everytoken_engine.compat import peers as stock
from everytoken_engine.models.shapes import qwen_27b
from everytoken_engine.operations.projections import stock_call, title
from everytoken_engine.tuning.store import machine
from everytoken_kernels.attention.cases import DecodeCase, PrefillCase
from everytoken_kernels.case import microseconds
from everytoken_kernels.eight_bit.cases import EightBitCase
from everytoken_kernels.gdn.cases import GdnDecodeCase, GdnPrefillCase

QWEN = qwen_27b(stock_attention="TRITON_ATTN", order=compat.part().cache_order)


def report(label, case, peers, operations=0, candidate=0):
    """Ours has the settings that `EVERYTOKEN_KERNELS=all` takes, and is checked first."""

    def cell(name, us):
        rate = f"{operations / us / 1e6:.0f} TFLOP/s" if operations else ""
        return f"{name} {us:,.1f} us, {rate or f'{case.bytes_read() / us / 1e6:.2f} TB/s'}"

    settings = case.candidates()[candidate]
    error = case.checker("cuda")(settings)
    assert error < case.tolerance, f"{label} is wrong: {error}"
    inputs = case.timing_inputs()
    cells = [cell("ours", case.time(inputs, settings)), f"error {error:.1e}"]
    for name, peer in peers.items():
        cells.append(cell(name, microseconds([peer(case, x) for x in inputs], case.graphed)))
    print(f"| {label} | {' | '.join(cells)} |", flush=True)


def attention():
    backends = ["TRITON_ATTN", *["FLASH_ATTN"] * current_platform.is_cuda()]
    peers = {backend: partial(stock.attention, backend=backend) for backend in backends}
    prefill = PrefillCase(**QWEN.attention, rows=((4096, 16384 + 4096),))
    report("Prefill, 4,096 over 16,384", prefill, peers, prefill.operations())
    report("The same, portable kernel", prefill, {}, prefill.operations(), candidate=-1)
    in_int8 = partial(replace, int8=True, page=1552)
    report("The same, INT8 cache", in_int8(prefill), {}, prefill.operations())
    for rows, length in [(1, 21562), (10, 21562), (128, 2000)]:
        decode = DecodeCase(**QWEN.attention, rows=((1, length),) * rows)
        report(f"Decode, {rows} x {length:,}", decode, peers)
        report("The same, INT8 cache", in_int8(decode), {})


def linear():
    for projection, rows in itertools.product(QWEN.fused, (1, 4, 16, 32)):
        case = replace(projection.case, rows=rows)
        report(f"{title(case)} by {rows}", case, {"library": stock_call})


def fla_core(case, inputs):
    """Its delta rule inside vLLM's layer. Keys and values are of one size, so layouts agree."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return stock.gdn(case, inputs, backend="triton", rule=chunk_gated_delta_rule)


def gdn():
    peers = {"stock": partial(stock.gdn, backend="triton")}
    report("GDN decode", GdnDecodeCase(**QWEN.gdn, rows=((1, True),)), peers)
    if importlib.util.find_spec("fla"):
        peers["fla-core"] = fla_core
    report("GDN prefill, 4,096", GdnPrefillCase(**QWEN.gdn, rows=((4096, True),)), peers)


def eight_bit():
    kinds = ["int8", *["fp8"] * current_platform.supports_fp8()]
    for kind, rows, projection in itertools.product(
        kinds, (QWEN.eight_bit_tokens, 4096), QWEN.fused
    ):
        if kind in projection.eight_bit:
            case = EightBitCase(**vars(projection.case) | {"side": 0, "rows": rows}, kind=kind)
            operations = 2 * rows * case.n * case.k
            report(f"{title(case)} by {rows} in {kind}", case, {"bf16": stock_call}, operations)


if __name__ == "__main__":
    groups = {"attention": attention, "linear": linear, "gdn": gdn, "eight-bit": eight_bit}
    if not {*sys.argv[1:]} <= {*groups} or not torch.cuda.is_available():
        sys.exit(f"{__doc__}\nIt needs a card.")
    print(machine())
    with torch.inference_mode():
        for group in sys.argv[1:] or groups:
            groups[group]()
