"""Runs a command, and ends it and all its descendants once standard input closes.

This is a program of its own, between us and the engine. Its input is a pipe that only its
parent holds, so it closes however the parent ends, SIGKILL included. It imports nothing of ours.
Its exit status is the command's, or 128 plus the signal that killed the command.
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_POLL_S = 0.1
_ORPHAN_GRACE_S = 2.0  # lets Python's resource tracker free the engine's shared memory


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _children() -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(stat.parent.name))
    return found


def _end_orphans() -> None:
    """Orphans become our children, whatever group or session they have moved to."""
    deadline = time.monotonic() + _ORPHAN_GRACE_S
    asked: set[int] = set()
    with contextlib.suppress(ChildProcessError):  # none is left
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            for pid in _children():
                if time.monotonic() > deadline:
                    os.kill(pid, signal.SIGKILL)
                elif pid not in asked:
                    asked.add(pid)
                    os.kill(pid, signal.SIGTERM)
            time.sleep(_POLL_S)


def _supervise(command: list[str], grace_s: float, folder: str) -> int:
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: signals.append(number))
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    child = subprocess.Popen(
        command,
        cwd=folder,
        stdin=subprocess.DEVNULL,
        preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),  # should we be killed too
    )
    while child.poll() is None and not signals:
        if select.select([sys.stdin], [], [], _POLL_S)[0]:
            break
    child.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(grace_s)
    child.kill()
    status = child.wait()
    _end_orphans()
    return status if status >= 0 else 128 - status


def main() -> int:
    # `python -m` imports from its folder, where a `kernels` or `vllm` would pass for the package.
    folder = tempfile.mkdtemp(prefix="everytoken-")
    try:
        return _supervise(sys.argv[2:], float(sys.argv[1]), folder)
    finally:
        with contextlib.suppress(OSError):  # anything that the command wrote there stays
            os.rmdir(folder)


if __name__ == "__main__":
    sys.exit(main())
