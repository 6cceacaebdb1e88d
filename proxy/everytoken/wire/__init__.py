"""The bytes on the wire: SSE framing, request patching and engine dialects. No I/O."""
