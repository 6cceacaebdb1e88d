"""What a capture file holds, and how: a signature line, then one frame for each request.

A frame has two parts, an `Entry` and its `Content`, each MessagePack in zstd. A frame may name an
earlier one of the same file and tenant as its base. Each part is then compressed with the base's
as the dictionary, so a turn costs what it adds to its history. No frame needs another file, or
another tenant's frames, so deleting either orphans nothing. Each zstd frame has a checksum, and a
purged frame's parts are zeros. A reader leaves out a damaged frame and those built on it.
"""

import struct
from typing import Literal

import msgspec
import zstandard

from everytoken.meter.record import Outcome
from everytoken.store.folder import CAPTURES

FOLDER = "capture"  # inside the folder of traces
SUFFIX = CAPTURES
SIGNATURE_START = b"everytoken capture "
SIGNATURE = SIGNATURE_START + b"1\n"
# The base's offset (0 for none), then the sizes of the two parts, which follow.
FRAME = struct.Struct("<III")

Mode = Literal["shape", "full"]


class Entry(msgspec.Struct, array_like=True, kw_only=True, gc=False):
    """A request's lengths and times. New fields go last, with defaults."""

    id: str
    started_at: float
    duration_s: float
    ttft_s: float | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int = 0
    turn: int = 0  # how many requests of its session had ended at this instance
    queue_s: float | None = None
    mode: Mode
    endpoint: str
    model: str  # as in the trace
    alias: str | None = None  # the name that the client gave, if the engine knew it as another
    stream: bool = True
    outcome: Outcome | None = "ok"
    choices: int = 1
    tenant: str | None = None
    session: str | None = None
    instance: str | None = None
    wants_logprobs: bool = False
    is_dropped: bool = False  # its content was lost
    status: int | None = None
    tenant_source: str | None = None  # as --tenant gave it
    priority: int | None = None
    priority_in_header: bool = False  # or else in the body
    leg: str | None = None  # as in the trace
    is_scrubbed: bool = False  # a credential was taken out of its body


class Content(msgspec.Struct, array_like=True, kw_only=True, gc=False):
    """Ids are kept as the engine spelled them, `b"1,2,3"`, so the proxy never parses them."""

    # Both modes. A completion may have several prompts.
    prompt_lengths: list[int] = []
    # `shape`: for each prompt, 8 bytes for each block of it and of its answer. See `_blocks`.
    hashes: list[bytes] = []
    # `full`
    scope: bytes = b""  # equal for requests that can share the engine's cache
    body: bytes | None = None
    prompts: list[bytes] = []
    outputs: list[bytes | None] = []  # for each choice; None unless every id is there
    logprobs: list[bytes | None] = []  # for each choice, as little-endian float32
    answer_key: bytes = b""  # of its trace's `digest`
    # Both modes: 8 keyed bytes for each image, sound or video of the prompt. None before 0.3.0.
    media: list[bytes] | None = None
    text_marks: bytes = b""  # `shape`, where the engine gave no ids. See `text_marks`.


def _dictionary(base: bytes) -> zstandard.ZstdCompressionDict | None:
    if not base:
        return None
    return zstandard.ZstdCompressionDict(base, dict_type=zstandard.DICT_TYPE_RAWCONTENT)


def compress(part: bytes, *, base: bytes) -> bytes:
    # With the level's own tables, zstd forgets the start of a long history and stores it again.
    size_log = (len(base) + len(part)).bit_length()
    parameters = zstandard.ZstdCompressionParameters.from_level(
        3,
        window_log=min(max(size_log, 10), 27),
        hash_log=min(max(size_log - 1, 10), 24),
        write_checksum=True,
    )
    compressor = zstandard.ZstdCompressor(
        compression_params=parameters, dict_data=_dictionary(base)
    )
    return compressor.compress(part)


def decompress(data: bytes, *, base: bytes) -> bytes:
    """Raises ValueError for data that is damaged or erased."""
    try:
        if not 0 <= zstandard.frame_content_size(data) < 1 << 30:
            raise ValueError("not a size that the proxy writes")
        return zstandard.ZstdDecompressor(dict_data=_dictionary(base)).decompress(data)
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from None
