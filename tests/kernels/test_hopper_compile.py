"""What the interpreter cannot run, in Gluon or PTX, compiles for a Hopper and fits on one."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels.hazards import early_writes
from tests.kernels.lanes import along_rows

SHARED_BYTES = 227 * 1024
SPILLED_BYTES = 16  # Triton 3.6 spills two words of prefill attention
NARROW_LOADS = 32  # of one or two bytes. A tile whose alignment is forgotten takes over 100
RING_BYTES = 48 * 1024  # of grouped experts, whose tiles are tuned for several programs at once
SHUFFLES = 200  # of GDN's decode. With a whole warp along each line, it takes 270 to 730
GLUON = {"prefill_attention_hopper", "copied_product", "hopper_gdn_verify", "sliced_experts"}
GLUON |= {"hopper_decode_attention"}
QUADS = {"vector_product", "up_by_row", "down_by_row"}


@pytest.mark.slow
@pytest.mark.both_vllms
@pytest.mark.timeout(600)
def test_the_gluon_kernels_come_first_and_fit_and_no_candidate_races():
    command = [sys.executable, "-m", "tests.kernels.offline", "sm90"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    compiled = [json.loads(line) for line in done.stdout.splitlines()]
    assert [each for each in compiled if each["early_writes"]] == []
    assert [each for each in compiled if each["shared"] > SHARED_BYTES] == []
    assert {each["kernel"] for each in compiled if each["quads"]} == QUADS
    assert [each for each in compiled if not all(each["quads"])] == []
    first = [each for each in compiled if each["rank"] == 0]
    assert {each["kernel"] for each in first} >= GLUON
    assert [each for each in first if each["spilled"] > SPILLED_BYTES] == []
    assert [each for each in first if each["narrow_loads"] > NARROW_LOADS] == []
    assert max(each["shared"] for each in first if each["kernel"] == "grouped_product") < RING_BYTES
    assert max(each["shuffles"] for each in first if each["kernel"] == "_gdn_decode") < SHUFFLES
    # Weights that crossed shared memory to meet their inputs would take 4 KB. In FP8 they may.
    in_16_bits = [each for each in first if "weights=" not in each["case"]]
    assert max(each["shared"] for each in in_16_bits if each["kernel"] == "down_by_row") < 4096


@pytest.mark.parametrize(("left_running", "expected"), [(0, []), (1, ["0000 LDS.64 R10"])])
def test_a_write_under_the_last_turn_s_product_is_found(left_running, expected):
    loop = [
        "LDS.64 R10, [R2]",
        "HGMMA.64x16x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0",
        f"WARPGROUP.DEPBAR.LE gsb0, {left_running:#x}",
        "MOV R12, RZ",
        "@P0 BRA 0x0",
        "EXIT",
    ]
    sass = "\n".join(f"/*{16 * line:04x}*/ {each} ;" for line, each in enumerate(loop))
    assert early_writes(sass) == expected


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("blocked<{sizePerThread = [1, 1], threadsPerWarp = [1, 32]}>", True),
        ("blocked<{sizePerThread = [1, 2], threadsPerWarp = [1, 32]}>", False),  # runs repeat
        ("blocked<{sizePerThread = [1, 1], threadsPerWarp = [4, 8]}>", False),
        ("linear<{register = [], lane = [[0, 1], [0, 2], [0, 4], [0, 8], [0, 16]]}>", True),
        ("linear<{register = [], lane = [[0, 1], [0, 2], [0, 4], [0, 8], [0, 0]]}>", False),
        ("linear<{register = [], lane = [[1, 0], [0, 1], [0, 2], [0, 4], [0, 8]]}>", False),
    ],
)
def test_a_warp_that_leaves_its_row_or_repeats_a_run_is_found(layout, expected):
    use = '%0 = tt.elementwise_inline_asm "mma.sync" %1 -> tensor<4x32xf32, #name>'
    assert along_rows(f"#name = #ttg.{layout}\n{use}") == [expected]
