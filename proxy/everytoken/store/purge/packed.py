"""Knows packed data by its signature: at a file's start, or where `cat` has joined it to text."""

import re

# zip, zstd, xz, bzip2, 7z, lz4, gzip, Parquet, and our captures
_SIGNATURES = (
    rb"PK\x03\x04|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY&SY|7z\xbc\xaf|\x04\x22\x4d\x18|\x1f\x8b\x08"
    rb"|PAR1\x15|everytoken capture \d+\n"
)
UNSEARCHABLE = "it is packed or is not text, so it cannot be searched: unpack, move or delete it"
JOINED = "a file of another kind was joined to it, and cannot be searched: move or delete it"
NOT_ONLY_CAPTURES = "it is damaged, or holds more than captures: move or delete it"

# At a file's start, less of a signature is enough, and tar has one too.
starts_packed = re.compile(_SIGNATURES + rb"|BZh\d1AY|\x1f\x8b|PAR1|.{257}ustar", re.DOTALL).match
holds_packed = re.compile(_SIGNATURES).search
