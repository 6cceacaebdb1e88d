"""Read the traces that `everytoken serve --trace-dir` writes.

from everytoken import traces

for trace in traces.read("runs/prod"):
    print(trace.id, trace.ttft_s)
"""

from everytoken.errors import UserError as ReadError
from everytoken.meter.record import Choice
from everytoken.meter.record import Record as Trace
from everytoken.store.captures.episodes import Episode
from everytoken.traces._api import ReadWarning, episodes, read

__all__ = ["Choice", "Episode", "ReadError", "ReadWarning", "Trace", "episodes", "read"]
