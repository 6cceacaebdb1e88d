"""An exchange that the proxy has to end by itself."""

from everytoken.meter.outcome import Error, status_of


class RelayError(Exception):
    """The message goes to the client, as a response or as a stream's last event."""

    def __init__(self, code: Error, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.status = status_of(code)
