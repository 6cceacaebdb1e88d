"""Decides which fields to add to a request, from how the engine took them before."""

from everytoken.wire.request import Added, Request

_REFUSAL_LASTS_S = 600.0
# `owned_by` in /v1/models, for the engines whose streams can be counted without asking for usage.
_COUNTABLE_OWNERS = ("vllm", "fastdeploy", "llamacpp")
_NOTHING = Added()

_Key = tuple[str, bool, Added]


class Negotiation:
    """Kept by endpoint and by streaming or not: SGLang refuses ids on streamed chat only."""

    def __init__(self) -> None:
        self._needs_usage = False
        self._accepted: set[_Key] = set()
        self._refused_until_s: dict[_Key, float] = {}

    def forget(self) -> None:
        """The engine went away, and another kind may take its place."""
        self._accepted.clear()
        self._refused_until_s.clear()

    def saw_owner(self, owner: str) -> None:
        if not self._accepted:  # a guess, which never overrides what a stream has shown
            self._needs_usage = owner.lower() not in _COUNTABLE_OWNERS

    def saw_stream(self, request: Request, added: Added, *, countable: bool) -> None:
        """A stream ended well. It was `countable` if it needed no usage chunk."""
        if added.ids and not request.hides_reasoning:
            self._needs_usage = not countable

    def offers(self, request: Request, now_s: float) -> list[Added]:
        """What to add, best first. The last offer adds nothing."""
        ids, usage = request.may_add_ids, request.may_add_usage
        ids_will_do = not (self._needs_usage or request.hides_reasoning)
        offers = [Added(ids, usage and not (ids_will_do and (ids or request.asks_ids)))]
        if ids:
            offers.append(Added(usage=usage))
        return [
            *(
                added
                for added in offers
                if added != _NOTHING
                and self._refused_until_s.get((request.endpoint, request.stream, added), 0) <= now_s
            ),
            _NOTHING,
        ]

    def is_proven(self, request: Request, added: Added) -> bool:
        return (request.endpoint, request.stream, added) in self._accepted

    def settle(self, request: Request, refused: list[Added], taken: Added, now_s: float) -> None:
        """The engine answered to `taken`, after refusing the same request with each other offer."""
        self._accepted.add((request.endpoint, request.stream, taken))
        for added in refused:
            key = (request.endpoint, request.stream, added)
            if key in self._accepted:  # one odd request must not cost everyone their ids
                self._accepted.remove(key)
            else:
                self._refused_until_s[key] = now_s + _REFUSAL_LASTS_S
