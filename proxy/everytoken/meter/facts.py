"""What is known of a request apart from its answer. One object, from arrival to every observer."""

from dataclasses import dataclass, field
from typing import Protocol

from everytoken.meter.formulas import UNKNOWN
from everytoken.meter.record import Engine
from everytoken.wire.jsonedit import Text
from everytoken.wire.lens import Lens
from everytoken.wire.request import Request


class Witness(Protocol):
    """Keeps what its lens finds. These methods run on the event loop, and must be quick."""

    @property
    def lens(self) -> Lens: ...

    def saw_request(self, request: Request, body: Text, lens: Lens) -> None:
        """It may keep the body, and must not change it. `lens` is the one that `asks` gave."""

    def saw(self, finding: object) -> None: ...


@dataclass(slots=True, kw_only=True)
class Facts:
    id: str
    endpoint: str
    started_at: float  # Unix time
    tenant: str | None = None  # one that the body names is known once that is read
    session: str | None = None
    labels: dict[str, str] | None = None
    instance: str | None = None
    capture: str | None = None
    replay_of: str | None = None
    steps_tag: int | None = None
    witness: Witness | None = None  # an observer may set it when the request is opened
    answer_key: bytes | None = field(default=None, repr=False)  # without it there is no digest
    model: str = UNKNOWN  # as a label
    max_model_len: int | None = None
    engine: Engine | None = None
    answer_id: str | None = None  # the engine's name for its answer, once the request has ended
    request: Request = field(init=False)  # only defaults until the body is read

    def __post_init__(self) -> None:
        self.request = Request(self.endpoint)
