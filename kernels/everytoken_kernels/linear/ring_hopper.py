"""What the products that the copy engine feeds have in common: a ring of buffers, in Gluon."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from everytoken_kernels.gluon_names import barrier

FLAT = gl.constexpr(gl.NVMMASharedLayout(128, 16, rank=2))


@gluon.constexpr_function
def ring_shape(count: int, piece: list[int]) -> list[int]:
    return [count, *piece]


@gluon.jit
def open_barriers(filled: gl.shared_memory_descriptor, COUNT: gl.constexpr) -> None:
    for slot in gl.static_range(COUNT):
        mbarrier.init(filled.index(slot), count=1)
    hopper.fence_async_shared()
    barrier()
