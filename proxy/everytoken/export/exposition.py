"""The text of /metrics, made in steps. In a thread, it would contend with every token."""

import copy
import re
from collections.abc import Callable, Iterator
from types import SimpleNamespace

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.utils import floatToGoString

_EOF = b"# EOF\n"
_HEADS = re.compile(rb"(?:#.*\n)*")
_NAME = re.compile(rb"(?:# (?:HELP|TYPE) )?([\w:]*)")
_TYPE = re.compile(rb"^# TYPE (\S+)", re.MULTILINE)
_LAST_BUCKET = re.compile(r'^(.*[{,]le=")\+Inf(".*\} )\S+\n', re.MULTILINE)
_SLICE_BYTES = 1 << 16


class Exposition:
    def __init__(self, accept: str) -> None:
        self._encode, self.media_type = choose_encoder(accept)
        self._parts: list[bytes] = []
        self._names: set[bytes] = set()
        self._ending = b""

    def add(self, registry: CollectorRegistry) -> Iterator[None]:
        """A collector may cut a large family into several of one name, which follow each other."""
        name = None
        for family in registry.collect():
            text = self._text_of_buckets(family) or self._text_of(family)
            if family.name == name and (heads := _HEADS.match(text)):
                text = text[heads.end() :]
            else:
                self._names.update(_TYPE.findall(text))
            name = family.name
            self._parts.append(text)
            yield

    def _text_of(self, family: Metric) -> bytes:
        text = self._encode(SimpleNamespace(collect=lambda: [family]))  # type: ignore[arg-type,unused-ignore]
        if text.endswith(_EOF):
            text, self._ending = text.removesuffix(_EOF), _EOF
        return text

    def _text_of_buckets(self, family: Metric) -> bytes | None:
        """Of one histogram. The library would escape its labels again for each of 150 buckets."""
        edges = [sample.labels.get("le") for sample in family.samples]
        if family.type != "histogram" or edges.count("+Inf") != 1:
            return None
        rest, count = copy.copy(family), edges.index("+Inf")
        buckets, rest.samples = family.samples[:count], family.samples[count:]
        text = self._text_of(rest).decode()
        if not (last := _LAST_BUCKET.search(text)):
            return None
        before, after = last.groups()
        spelt: Callable[[float], str] = floatToGoString
        lines = (f"{before}{b.labels['le']}{after}{spelt(b.value)}\n" for b in buckets)
        return "".join((text[: last.start()], *lines, text[last.start() :])).encode()

    def append(self, text: bytes) -> Iterator[None]:
        """Another server's metrics, less those that have a name of ours, such as `process_`."""
        start = 0
        while start < len(text):
            end = text.find(b"\n", start + _SLICE_BYTES) + 1 or len(text)
            lines = text[start:end].split(b"\n")
            self._parts.append(b"".join(line + b"\n" for line in lines if self._is_new(line)))
            start = end
            yield

    def _is_new(self, line: bytes) -> bool:
        name = found[1] if (found := _NAME.match(line)) else b""
        is_ours = name in self._names or name.startswith(b"everytoken_")  # from a second proxy
        return bool(line) and not is_ours and line != _EOF.rstrip()

    def text(self) -> bytes:
        return b"".join((*self._parts, self._ending))
