"""An exchange that the proxy has to end by itself."""

from everytoken.meter.record import Outcome


class RelayError(Exception):
    """`status` and the message go to the client, as a response or as a stream's last event."""

    def __init__(self, status: int, outcome: Outcome, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.outcome = outcome
