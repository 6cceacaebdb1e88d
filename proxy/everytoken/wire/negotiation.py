"""Decides which fields to add to a request, from how the engine took them before."""

from everytoken.wire.request import CHAT, Added, Request

_REFUSAL_LASTS_S = 600.0
_COUNTABLE = ("vllm", "fastdeploy", "llamacpp")  # their streams are counted without usage
_NOTHING = Added()

_Key = tuple[str, bool, Added]


def _key(request: Request, added: Added) -> _Key:
    """What a lens adds may quote the request, so only its presence counts."""
    return request.endpoint, request.stream, added._replace(extra=added.extra[:1])


class Negotiation:
    """Kept by endpoint and by streaming or not: SGLang refuses ids on streamed chat only."""

    def __init__(self, *, ask_usage: bool = False) -> None:
        self.engine: str | None = None  # its name
        # As JSON. Empty if the engine has none, and None until a usage chunk has shown it.
        self.system_fingerprint: bytes | None = None
        self._asks_usage = ask_usage
        self._needs_usage = False
        self._accepted: set[_Key] = set()
        self._refused_until_s: dict[_Key, float] = {}

    def forget(self) -> None:
        """The engine went away, and another kind may take its place."""
        self.system_fingerprint = None
        self._accepted.clear()
        self._refused_until_s.clear()

    def saw_engine(self, name: str) -> None:
        self.engine = name
        if not self._accepted:  # a guess, which never overrides what a stream has shown
            self._needs_usage = name not in _COUNTABLE

    def saw_stream(self, request: Request, added: Added, *, countable: bool) -> None:
        """A stream ended well. It was `countable` if it needed no usage chunk."""
        if added.ids and not request.hides_reasoning:
            self._needs_usage = not countable

    def _with_usage(self, request: Request) -> Added:
        """`continuous_usage_stats` must stay as it would be without our `include_usage`."""
        if not request.may_add_usage:
            return _NOTHING
        if self.engine == "tensorrt_llm":  # there it is on unless switched off
            return Added(usage=True, no_running_usage=True)
        if not request.asks_running_usage or self.engine == "sglang":  # there it acts alone
            return Added(usage=True)
        # Elsewhere it sleeps until usage is asked for. An unknown engine may be of either kind.
        return Added(usage=True, no_running_usage=True) if self.engine else _NOTHING

    def offers(self, request: Request, now_s: float, extra: bytes = b"") -> list[Added]:
        """What to add, best first. The last offer adds nothing."""
        is_refused = self.engine == "sglang" and request.stream and request.endpoint == CHAT
        ids, usage = request.may_add_ids and not is_refused, self._with_usage(request)
        # llama.cpp gives its counts unasked, and would move them off the client's last chunk.
        wants_usage = self._asks_usage and self.engine != "llamacpp"
        ids_will_do = not (wants_usage or self._needs_usage or request.hides_reasoning)
        best = (_NOTHING if ids_will_do and (ids or request.asks_ids) else usage)._replace(ids=ids)
        offers = dict.fromkeys((best._replace(extra=extra), best, usage if ids else _NOTHING))
        return [
            *(
                added
                for added in offers
                if added != _NOTHING and self._refused_until_s.get(_key(request, added), 0) <= now_s
            ),
            _NOTHING,
        ]

    def is_proven(self, request: Request, added: Added) -> bool:
        return _key(request, added) in self._accepted

    def settle(self, request: Request, refused: list[Added], taken: Added, now_s: float) -> None:
        """The engine answered to `taken`, after refusing the same request with each other offer."""
        self._accepted.add(_key(request, taken))
        for added in refused:
            key = _key(request, added)
            if key in self._accepted:  # one odd request must not cost everyone their ids
                self._accepted.remove(key)
            else:
                self._refused_until_s[key] = now_s + _REFUSAL_LASTS_S
