"""`verify` for Hopper cards, in Gluon.

A step with drafts waits for this kernel, so it reads all that it can while the projection is still
running.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from everytoken_kernels.gdn.draft_rows import locate_row
from everytoken_kernels.gdn.gates import log_decay, unit_length
from everytoken_kernels.gluon_names import barrier
from everytoken_kernels.primitives import await_previous, release_next, silu

_BY_LINE = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_WHOLE = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


@gluon.jit
def _recur(
    state: gl.tensor,
    vectors: gl.shared_memory_descriptor,  # the tokens' queries, keys, values and decays
    memory: gl.tensor,
    memory_stride: gl.tensor,
    targets: gl.tuple,
) -> None:
    """Store the state after each token, and leave their results in place of the decays."""
    TOKENS: gl.constexpr = len(targets)
    ACROSS: gl.constexpr = gl.SliceLayout(0, state.type.layout)
    DOWN: gl.constexpr = gl.SliceLayout(1, state.type.layout)
    results: gl.tuple = ()
    for token in gl.static_range(TOKENS):
        k = vectors.index(TOKENS + token).load(ACROSS)[None, :]
        v = vectors.index(2 * TOKENS + token).load(DOWN)
        state *= vectors.index(3 * TOKENS + token).load(DOWN)[:, None]
        state += (v - gl.sum(state * k, 1))[:, None] * k
        to = memory + targets[token].to(gl.int64) * memory_stride
        gl.store(to, state.to(memory.dtype.element_ty), targets[token] > 0)
        q = vectors.index(token).load(ACROSS)[None, :]
        results = results + (gl.sum(state * q, 1),)  # noqa: RUF005 (Triton cannot unpack here)
    for token in gl.static_range(TOKENS):
        vectors.index(3 * TOKENS + token).store(results[token])


@gluon.jit(
    do_not_specialize=["slot_stride", "accepted_stride"],
    do_not_specialize_on_alignment=["slots", "starts", "accepted"],
)
def hopper_gdn_verify(
    qkvz: gl.tensor,
    ba: gl.tensor,
    conv: gl.tensor,
    a_log: gl.tensor,
    dt_bias: gl.tensor,
    norm: gl.tensor,
    history: gl.tensor,
    memory: gl.tensor,
    slots: gl.tensor,
    starts: gl.tensor,
    accepted: gl.tensor,
    readers: gl.tensor,
    out: gl.tensor,
    eps: gl.tensor,
    history_stride: gl.tensor,
    memory_stride: gl.tensor,
    slot_stride: gl.tensor,
    accepted_stride: gl.tensor,
    AGE_STRIDE: gl.constexpr,
    CHANNEL_STRIDE: gl.constexpr,
    KEY_HEADS: gl.constexpr,
    HEADS: gl.constexpr,
    SIZE: gl.constexpr,
    TOKENS: gl.constexpr,
    LANES: gl.constexpr,  # threads that share a line of the memory
) -> None:
    GROUP: gl.constexpr = HEADS // KEY_HEADS
    WIDTH: gl.constexpr = 2 * (KEY_HEADS + HEADS) * SIZE
    STATE: gl.constexpr = gl.BlockedLayout(
        [1, 4], [32 // LANES, LANES], [gl.num_warps(), 1], [1, 0]
    )
    LINES: gl.constexpr = gl.BlockedLayout([1, 4], [1, 32], [gl.num_warps(), 1], [1, 0])
    head, row = gl.program_id(0), gl.program_id(1)
    release_next(True)
    # The indices and states are set before the forward pass begins, so they need no wait.
    first, count, kept, slots, home, source = locate_row(
        row, starts, accepted, accepted_stride, slots, slot_stride
    )
    # Each token's query, key, value and gate are the lines of one tile.
    line = gl.arange(0, 4 * TOKENS, gl.SliceLayout(1, LINES))[:, None]
    dims = gl.arange(0, SIZE, gl.SliceLayout(0, LINES))[None, :]
    part, step = line // TOKENS, line % TOKENS
    out += ((first + step) * HEADS + head) * SIZE + dims
    if (home > 0) & (source > 0) & (count > 0):
        down = gl.arange(0, SIZE, gl.SliceLayout(1, STATE))[:, None]
        across = gl.arange(0, SIZE, gl.SliceLayout(0, STATE))[None, :]
        cells = memory + head * SIZE * SIZE + (down * SIZE + across)
        state = gl.load(cells + source * memory_stride).to(gl.float32)
        key_part = part * KEY_HEADS + head // GROUP
        own_part = 2 * KEY_HEADS + (part - 2) * HEADS + head
        channels = gl.where(part < 2, key_part, own_part) * SIZE + dims
        past = history + home * history_stride + channels * CHANNEL_STRIDE
        taps = [gl.load(conv + channels * 4 + tap, part < 3, 0.0) for tap in (0, 1, 2, 3)]
        olds = [
            gl.load(past + (kept + step + tap) * AGE_STRIDE, (step + tap < 3) & (part < 3), 0.0)
            for tap in (0, 1, 2, 3)
        ]
        targets: gl.tuple = ()
        for token in gl.static_range(TOKENS):
            targets = targets + (gl.load(slots + token, token < count, 0),)  # noqa: RUF005
        scale, rate, bias = gl.load(norm + dims), gl.load(a_log + head), gl.load(dt_bias + head)
        # Several programs read one key head's history. The last to have read it replaces it.
        barrier()
        readers += row * KEY_HEADS + head // GROUP
        last = gl.atomic_add(readers, 1, sem="acq_rel") % GROUP == GROUP - 1
        await_previous(True)

        latest = qkvz + (first + step) * WIDTH + channels
        window = [
            gl.load(latest + (tap - 3) * WIDTH, (step + tap >= 3) & (step < count), 0.0)
            for tap in (0, 1, 2, 3)
        ]
        window = [
            gl.where(step + tap < 3, olds[tap].to(window[tap].dtype), window[tap])
            for tap in (0, 1, 2, 3)
        ]
        b_or_a = gl.load(ba + (2 * (first + step) + (part == 3)) * HEADS + head, step < count, 0.0)
        mixed = taps[0].to(gl.float32) * window[0]
        for tap in gl.static_range(1, 4):
            mixed += taps[tap].to(gl.float32) * window[tap]
        mixed = silu(gl.where(part < 3, mixed, window[3]))
        vectors = gl.allocate_shared_memory(gl.float32, [4 * TOKENS, SIZE], _BY_LINE)
        whole = vectors._reinterpret(gl.float32, [4 * TOKENS, SIZE], _WHOLE)
        # The write's strength multiplies a key by a key or a value, so each takes its root.
        root = gl.where(part == 0, 1.0, gl.rsqrt(1.0 + gl.exp(-b_or_a.to(gl.float32))))
        lines = gl.where(part < 2, unit_length(mixed), mixed) * root
        whole.store(gl.where(part < 3, lines, gl.exp(log_decay(b_or_a, rate, bias))))
        ours = (part == 2) | ((part < 2) & last)
        KEPT: gl.constexpr = history.dtype.element_ty
        gl.store(past, window[1].to(KEPT), ours & (step == 0))
        gl.store(past + AGE_STRIDE, window[2].to(KEPT), ours & (step == 0))
        gl.store(past + (step + 2) * AGE_STRIDE, window[3].to(KEPT), ours & (step < count))
        gl.atomic_add(readers, -GROUP, last, sem="relaxed")
        barrier()
        _recur(state, vectors, cells, memory_stride, targets)
        barrier()
        result = whole.load(LINES) * SIZE**-0.5
        result *= gl.rsqrt(gl.sum(result * result, 1) / SIZE + eps)[:, None] * mixed * scale
    else:
        await_previous(True)
        result = gl.zeros([4 * TOKENS, SIZE], gl.float32, LINES)
    gl.store(out, result.to(out.dtype.element_ty), (part == 3) & (step < count))
