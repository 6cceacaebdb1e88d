"""Where processes listen, read from /proc."""

import contextlib
import os
from pathlib import Path

LOOPBACK = "0100007F"  # 127.0.0.1, as /proc writes it


def listening_addresses(pids):
    sockets = set()
    for descriptor in (link for pid in pids for link in Path(f"/proc/{pid}/fd").glob("*")):
        with contextlib.suppress(OSError):
            sockets.add(os.readlink(descriptor))
    tables = (table.read_text() for table in Path("/proc/net").glob("tcp*"))
    rows = (line.split() for table in tables for line in table.splitlines()[1:])
    return {row[1][:-5] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}
