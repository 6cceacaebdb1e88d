"""What all exchanges share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from everytoken.export.request_log import RequestLog
from everytoken.meter.observer import Observer
from everytoken.relay.budget import Budget
from everytoken.relay.clock import Clock
from everytoken.relay.engine_state import EngineState
from everytoken.relay.failure import RelayError
from everytoken.relay.helpers import Helpers
from everytoken.relay.identity import Identity
from everytoken.relay.pool import Pool
from everytoken.relay.settings import Settings
from everytoken.relay.steps import StepFeed
from everytoken.relay.turns import Turns

SHUTTING_DOWN = "the proxy is shutting down"


class Interruptible(Protocol):
    def interrupt(self, error: RelayError) -> None: ...


@dataclass(kw_only=True)
class Relay:
    settings: Settings
    identity: Identity
    pool: Pool
    engine: EngineState
    budget: Budget
    turns: Turns
    helpers: Helpers
    clock: Clock
    observers: list[Observer]
    log: RequestLog | None
    count_refusal: Callable[[str], None]
    steps: StepFeed | None = None
    open: set[Interruptible] = field(default_factory=set)
    open_ids: set[str] = field(default_factory=set)
    admitted: int = 0  # of the open ones, those that were not refused
    is_draining: bool = False
