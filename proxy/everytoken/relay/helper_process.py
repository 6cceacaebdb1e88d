"""A helper's side of its socket. It imports little, so that it starts quickly.

A message is two lengths, a pickle and a text. The proxy sends a job and its text. The helper sends
back the job's result and its text, unless that is unchanged.
"""

import gc
import os
import pickle
import socket
import struct
from typing import BinaryIO

LENGTHS = struct.Struct("=qq")
UNCHANGED = -1


def _answer(jobs: BinaryIO, results: socket.socket) -> bool:
    if not (lengths := jobs.read(LENGTHS.size)):
        return False
    job_bytes, text_bytes = LENGTHS.unpack(lengths)
    job = pickle.loads(jobs.read(job_bytes))
    text = jobs.read(text_bytes)
    result, edited = job(text)
    pickled = pickle.dumps(result, pickle.HIGHEST_PROTOCOL)
    results.sendall(LENGTHS.pack(len(pickled), UNCHANGED if edited is text else len(edited)))
    results.sendall(pickled)
    if edited is not text:
        results.sendall(edited)
    return True


def main() -> None:
    """Runs until the proxy closes the socket, which is standard input."""
    os.nice(5)  # where cores are few, tokens come first
    gc.disable()  # JSON has no cycles, and collecting while it is parsed takes most of the time
    with socket.socket(fileno=0) as proxy, proxy.makefile("rb") as jobs:
        proxy.setblocking(True)
        while _answer(jobs, proxy):
            gc.collect()
