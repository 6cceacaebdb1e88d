"""Starts `vllm serve` again with stock's kernels, in the same process.

Graphs, compiled code and the cache's layout are all made for the kernels that were attached, so
nothing short of a new start gives stock. The engine's core asks the command's process by a signal.
That ends the processes that it has started, and becomes the same command once more.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import time
from pathlib import Path

import psutil

_COMMAND = "_EVERYTOKEN_COMMAND_PID"
_SIGNAL = signal.SIGRTMIN + 5
_GRACE_S = 5
_PATIENCE_S = 60


def listen() -> None:
    """In vLLM's own command alone. Anyone else's program must not be run twice."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    is_vllm = Path(sys.argv[0]).name == "vllm" or (
        spec and spec.name.startswith("vllm.entrypoints")
    )
    is_first = multiprocessing.parent_process() is None
    if not (is_vllm and is_first and threading.current_thread() is threading.main_thread()):
        return
    env = os.environ | {"EVERYTOKEN_KERNELS": "off"}
    others = {*psutil.Process().children(recursive=True)}  # such as a shell's `tee`

    def start_again(*_: object) -> None:
        ours = [each for each in psutil.Process().children(recursive=True) if each not in others]
        for end in (psutil.Process.terminate, psutil.Process.kill):
            for process in ours:
                with contextlib.suppress(psutil.NoSuchProcess):
                    end(process)
            _, ours = psutil.wait_procs(ours, timeout=_GRACE_S)
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], env)

    signal.signal(_SIGNAL, start_again)
    os.environ[_COMMAND] = str(os.getpid())


def is_possible() -> bool:
    return os.environ.get(_COMMAND) in {str(each.pid) for each in psutil.Process().parents()}


def ask() -> None:
    """Returns only if the command did not end this process."""
    os.kill(int(os.environ[_COMMAND]), _SIGNAL)
    time.sleep(_PATIENCE_S)
