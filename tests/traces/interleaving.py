"""Serves, rotates, purges and kills in a seeded order, and holds the folder to a model of it.

Usage: python -m tests.traces.interleaving SEED...

Proxies and purges are forks of this process, with the real writers. A fuse kills one with SIGKILL
at its n-th change to the disk, in the midst of a write too. Each request has a model of its own,
so that usage shows any single request that is lost or doubled.
"""

import contextlib
import json
import logging
import multiprocessing
import os
import random
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import msgspec
import zstandard
from prometheus_client import CollectorRegistry

from everytoken.capture import recorder
from everytoken.errors import UserError
from everytoken.meter.facts import Facts
from everytoken.meter.observer import Purge
from everytoken.meter.timeline import Timeline
from everytoken.store import orders, trace_writer
from everytoken.store.captures.index import index_of
from everytoken.store.discovery import find
from everytoken.store.ledger import read_ledger
from everytoken.store.purge.erasure import purge
from everytoken.store.purge.search import Search
from everytoken.store.schema import Records, decode_trace
from tests.traces.test_trace_writer import record

FORK = multiprocessing.get_context("fork")
ANSWERS = {"tenant-ann": 710001, "tenant-bob": 720002, "tenant-cyd": 730003, "tenant-dee": 740004}
NEVER_PURGED = "tenant-dee"
STEPS = 40


def light_fuse(changes):
    def burning(name):
        real = getattr(os, name)

        def change(*arguments, **more):
            nonlocal changes
            changes -= 1
            if changes < 0:
                # A receipt lies within one page, and Linux heeds a kill only between pages.
                if "write" in name and not bytes(arguments[1][:10]).startswith(b'{"traces"'):
                    descriptor, data, *rest = arguments
                    real(descriptor, data[: len(data) // 2], *rest)
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*arguments, **more)

        return change

    for name in ("write", "pwrite", "replace", "unlink", "fsync") if changes is not None else ():
        setattr(os, name, burning(name))


def body_of(number, tenant):
    return json.dumps({"prompt": f"{tenant} says {number} {ANSWERS[tenant]}"}).encode()


def serve(folder, pipe, *, trace_bytes, capture_bytes, fuse):
    registry = CollectorRegistry()
    limits = {"max_bytes": capture_bytes, "max_age_s": None}
    observers = [
        trace_writer.TraceWriter(folder, keep_ids=True, max_bytes=trace_bytes, registry=registry),
        recorder.Recorder(
            folder, mode="full", logprobs=False, secret=b"s", registry=registry, **limits
        ),
        warden := orders.Warden(folder),
    ]
    loop = FORK.Lock()

    def on_loop(function):
        with loop:
            function()

    warden.start(observers, on_loop=on_loop)
    light_fuse(fuse)
    while (batch := pipe.recv()) is not None:
        for number, tenant in batch:
            trace = record(number)
            trace.choices[0].token_ids = [ANSWERS[tenant]] * 3
            trace.tenant, trace.model, trace.started_at = tenant, str(number), time.time()
            facts = Facts(id=trace.id, endpoint=trace.endpoint, started_at=trace.started_at)
            with loop:
                for observer in observers:
                    observer.opened(Timeline(facts, lambda: 0), [])
                facts.witness.saw_request(facts.request, body_of(number, tenant), None)
                for observer in observers:
                    observer.ended(trace)
        for observer in observers if not batch else ():
            observer.settle(Purge(lambda _: False, keeps_usage=True))
        pipe.send("done")
    for observer in observers:
        observer.close()


def erase(root, tenant, *, keeps_usage, fuse):
    light_fuse(fuse)
    left = purge([root], Search({tenant}, keeps_usage=keeps_usage)).left
    assert not left, left


class World:
    def __init__(self, root, seed):
        self.root, self.chance = root, random.Random(seed)
        self.trace_bytes = self.chance.choice([12_000, 150_000, 1 << 30])
        self.capture_bytes = self.chance.choice([8_000, 1 << 30, 1 << 30])
        self.folders = [root / "a", root / "a", root / "fleet/eu/1/b"]
        self.proxies = {}
        self.sent = {}  # each request's tenant
        self.waiting = {place: set() for place in range(len(self.folders))}
        self.billed, self.captured = set(), set()  # what must be there
        self.seen = Counter()

    def fuse(self, most):
        return self.chance.randrange(most) if self.chance.random() < 0.4 else None

    def ask(self, place, batch):
        """False if the proxy was killed."""
        if place not in self.proxies:
            pipe, theirs = FORK.Pipe()
            limits = {"trace_bytes": self.trace_bytes, "capture_bytes": self.capture_bytes}
            settings = {**limits, "fuse": self.fuse(80)}
            process = FORK.Process(
                target=serve, args=(self.folders[place], theirs), kwargs=settings
            )
            process.start()
            theirs.close()
            self.proxies[place] = process, pipe
        process, pipe = self.proxies[place]
        with contextlib.suppress(EOFError, OSError):
            pipe.send(batch)
            return pipe.recv()
        process.join()
        del self.proxies[place]
        assert process.exitcode in (-signal.SIGKILL, *[0] * (batch is None))
        self.seen["killed proxies"] += process.exitcode != 0
        if process.exitcode:
            self.waiting[place].clear()
        return process.exitcode == 0

    def send(self, tenants):
        place, first = self.chance.randrange(len(self.folders)), len(self.sent)
        numbers = range(first, first + self.chance.randrange(1, 25))
        batch = [(number, self.chance.choice(tenants)) for number in numbers]
        self.sent.update(batch)
        self.waiting[place].update(numbers)
        self.ask(place, batch)

    def flush(self, place, *, stop):
        if self.ask(place, None if stop else []):
            self.billed |= self.waiting[place]
            self.captured |= self.waiting[place]
            self.waiting[place].clear()

    def purge(self):
        victims = self.chance.sample(sorted(ANSWERS.keys() - {NEVER_PURGED}), 2)
        victims = victims[: self.chance.choice([1, 2])]
        jobs = []
        for tenant in victims:
            settings = {"keeps_usage": self.chance.random() < 0.5, "fuse": self.fuse(30)}
            process = FORK.Process(target=erase, args=(self.root, tenant), kwargs=settings)
            process.start()
            jobs.append((process, tenant, settings["keeps_usage"]))
        for _ in range(3):
            self.send(sorted(ANSWERS.keys() - victims))
        for process, tenant, keeps_usage in jobs:
            process.join()
            assert process.exitcode in (0, -signal.SIGKILL)
            self.seen["killed purges" if process.exitcode else "purges"] += 1
            theirs = {number for number, each in self.sent.items() if each == tenant}
            self.captured -= theirs
            self.billed -= set() if keeps_usage else theirs
            for waiting in self.waiting.values():
                waiting -= theirs
        for place in list(self.proxies):  # so that whatever was still queued shows
            self.flush(place, stop=False)
        usage, captures = self.check()
        for process, tenant, keeps_usage in jobs:
            if process.exitcode == 0:
                self.check_erased(tenant, usage, captures, keeps_usage=keeps_usage)

    def check(self):
        found = find([self.root])
        totals = (ledger := read_ledger(found)).totals
        assert not ledger.missing + ledger.unreadable, ledger.missing + ledger.unreadable
        self.seen["totals"] += len(totals)
        usage = Counter()
        for total in totals:
            usage[int(total.model)] += total.usage.requests
        for path in found.traces:
            usage.update(int(t.model) for _, t in Records(path, decode_trace))
        assert set(usage.values()) <= {1}, "a request is billed twice"
        assert not self.billed - usage.keys(), "usage is lost"
        captures = {}
        with contextlib.suppress(UserError), contextlib.closing(index_of(self.root)) as index:
            captures = {int(each.entry.id): index.content(each) for each in index.by_arrival()}
        for number in self.captured if self.capture_bytes == 1 << 30 else ():
            assert captures[number].body == body_of(number, self.sent[number])
        return usage, captures

    def check_erased(self, tenant, usage, captures, *, keeps_usage):
        assert tenant not in map(self.sent.get, [*captures, *([] if keeps_usage else usage)])
        for path in self.root.rglob("*"):
            with contextlib.suppress(IsADirectoryError):
                data = path.read_bytes()
                # The fraction of a time may end in the same digits.
                assert not re.search(rb"(?<![\d.])%d," % ANSWERS[tenant], data), path
                may_name = keeps_usage and path.parent.name == "ledger"
                assert may_name or tenant.encode() not in data, path
                for frame in (
                    data.split(b"\x28\xb5\x2f\xfd")[1:] if path.suffix == ".capture" else ()
                ):
                    assert tenant.encode() not in unpacked(frame), path

    def run(self):
        try:
            for _ in range(STEPS):
                what = self.chance.random()
                if what < 0.65 or not self.sent:
                    self.send(sorted(ANSWERS))
                elif what < 0.85:
                    self.flush(self.chance.randrange(len(self.folders)), stop=what < 0.72)
                else:
                    self.purge()
            for place in list(self.proxies):
                self.flush(place, stop=True)
            self.check()
        finally:
            for process, _ in self.proxies.values():
                process.kill()
        return self.seen


def unpacked(frame):
    """As much as can be had of a part with no base, whatever the file's own index says."""
    with contextlib.suppress(zstandard.ZstdError):
        return zstandard.ZstdDecompressor().decompressobj().decompress(b"\x28\xb5\x2f\xfd" + frame)
    return b""


if __name__ == "__main__":
    logging.disable()
    trace_writer.TraceWriter.batch_s = recorder.Recorder.batch_s = 0.03
    orders._LOOK_EVERY_S = 0.01
    seen = Counter()
    for seed in sys.argv[1:]:
        print(f"seed {seed}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as name:
            seen += World(Path(name), int(seed)).run()
    print(msgspec.json.encode(seen).decode())
