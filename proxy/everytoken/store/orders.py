"""How a purge reaches the proxies that write to a folder: through the folder, with files.

A proxy holds a lock on a file of its own there. A purge puts an empty file beside it: an order,
whose name has a salted hash of the tenant. The proxy obeys, and then deletes the order. So it needs
no port, works across machines, and takes no space on a full disk. Another empty file tells readers
that the proxy has dropped traces, and has yet to enter that in the ledger. The proxy's own file
says from when a kill would lose requests, and since when some are still open.
"""

import contextlib
import hashlib
import logging
import os
import re
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from itertools import islice
from math import inf
from pathlib import Path

from everytoken.meter.observer import Headers, Observer, OpenRequest, Purge
from everytoken.meter.record import Record
from everytoken.store import books, stops
from everytoken.store.folder import is_held, lock, made_at

ABANDONED = "abandoned"  # a cause of loss: a kill, or a copy of a running proxy's folder
PROXY = re.compile(r"\.everytoken-proxy-[0-9a-f]{16}")

_BEHIND = "-behind"
_LOOK_EVERY_S = 0.5
_OBEY_S = 20.0
_CLOSE_S = 2.0
_LATEST_TRACE_S = 600.0  # by which a trace is on the disk, after its request has ended
_MINUTE_S = 60
_FIELD_BYTES = 20
_WRITING_LOOKS = 4  # within which a trace is usually on the disk

_log = logging.getLogger(__name__)


def _hashed(tenant: str, salt: str) -> str:
    return hashlib.sha256(f"{salt}\0{tenant}".encode(errors="replace")).hexdigest()[:32]


def _is_among(salt: str, hashes: set[str], tenant: str | None) -> bool:
    return tenant is not None and _hashed(tenant, salt) in hashes


def _behind(proxy: Path) -> Path:
    return proxy.with_name(proxy.name + _BEHIND)


def _loss_of(proxy: Path, cause: str) -> books.Loss:
    """The time of a kill is when the proxy's file was last touched."""
    since = at = proxy.stat().st_mtime
    with contextlib.suppress(FileNotFoundError):
        since, cause = min(at, _behind(proxy).stat().st_mtime), books.UNWRITTEN
    since -= _LATEST_TRACE_S
    with contextlib.suppress(OSError, ValueError):  # a full disk leaves it empty
        since = min(since, int(proxy.read_bytes()[:_FIELD_BYTES]))
    return books.Loss("traces", cause, 1, since, at + _LOOK_EVERY_S)


def _proxies_in(folders: Iterable[Path]) -> list[Path]:
    paths = (path for folder in folders for path in folder.glob(".everytoken-proxy-*"))
    return [path for path in paths if PROXY.fullmatch(path.name)]


def sound_in(folders: Collection[Path]) -> set[str]:
    """The files of proxies that run in one of the folders, or have stopped there."""
    sound: set[str] = set()
    for proxy in _proxies_in(folders):
        with contextlib.suppress(OSError):
            sound.update([proxy.name] * is_held(proxy))
    return sound.union(*map(stops.stopped_in, folders))


def abandoned_in(folders: Collection[Path]) -> list[books.Loss]:
    """The proxies that are behind, or have left their file. The ledger has yet to know."""
    losses, running = {}, []
    for proxy in _proxies_in(folders):
        with contextlib.suppress(OSError):
            if not is_held(proxy):
                losses[proxy] = _loss_of(proxy, ABANDONED)
            elif _behind(proxy).exists():
                running.append(_loss_of(proxy, books.UNWRITTEN))
    sound = sound_in(folders) if losses else set()
    return running + [loss for proxy, loss in losses.items() if proxy.name not in sound]


def open_since(folder: Path) -> float:
    """The oldest arrival of which a running proxy may have yet to write the trace."""
    since = inf
    for proxy in _proxies_in([folder]):
        with contextlib.suppress(OSError, ValueError):
            if is_held(proxy):
                since = min(since, float(proxy.read_bytes()[_FIELD_BYTES:]))
    return since


def _withdraw(orders: Iterable[Path]) -> None:
    for order in orders:
        with contextlib.suppress(OSError):
            order.unlink()


def _clear_away(proxy: Path) -> None:
    """Its file stays until the ledger knows of the kill."""
    with contextlib.suppress(OSError):
        if proxy.name not in stops.stopped_in(proxy.parent):
            books.keep_stops(proxy.parent)
            books.enter(proxy.parent, books.Entries([_loss_of(proxy, books.KILLED)]))
            stops.note(proxy.parent, stops.CLEARED, proxy.name)
        proxy.unlink()
        _behind(proxy).unlink()


def _note_start(folder: Path, proxy: str) -> None:
    books.keep_stops(folder)
    stops.note(folder, stops.BEGAN, proxy)
    for name in stops.vanished_from(folder):
        books.enter(folder, books.lost_ends())
        stops.note(folder, stops.CLEARED, name)


def _running_in(folder: Path, *, is_live: bool = False) -> list[Path]:
    """In a live folder, the others were killed. In a backup, they may be running elsewhere."""
    running = []
    for proxy in _proxies_in([folder]):
        with contextlib.suppress(FileNotFoundError):
            if is_held(proxy):
                running.append(proxy)
                continue
            _withdraw(folder.glob(f"{proxy.name}.*"))
            if is_live:
                _clear_away(proxy)
    return running


def _is_awaited(proxy: Path, orders: list[Path]) -> bool:
    try:
        return any(order.exists() for order in orders) and is_held(proxy)
    except FileNotFoundError:  # it has stopped, and so has written all and holds nothing
        return False


def give_orders(
    folders: Iterable[Path], tenants: Iterable[str], *, lot_bits: int | None, trouble: list[str]
) -> int:
    """Wait until each proxy has obeyed, and count them. Without `lot_bits`, usage is kept."""
    salt, usage = secrets.token_hex(8), lot_bits or "keep"
    endings = [f"{salt}.{usage}.{_hashed(tenant, salt)}" for tenant in tenants]
    given: dict[Path, list[Path]] = {}
    for folder in folders:
        try:
            for proxy in _running_in(folder):
                orders = [folder / f"{proxy.name}.{ending}" for ending in endings]
                for order in orders:
                    os.close(os.open(order, os.O_WRONLY | os.O_CREAT, 0o600))
                given[proxy] = orders
        except OSError as error:
            trouble.append(f"{folder}: cannot reach the proxy that writes there: {error.strerror}")
    awaited, deadline = dict(given), time.monotonic() + _OBEY_S
    while awaited and time.monotonic() < deadline:
        time.sleep(0.02)
        # A snapshot by hard links has the proxy's file too, and gets no answer of its own.
        done = {proxy.name for proxy, orders in awaited.items() if not _is_awaited(proxy, orders)}
        for proxy in [proxy for proxy in awaited if proxy.name in done]:
            _withdraw(awaited.pop(proxy))
    trouble += [
        f"{proxy.parent}: its proxy did not answer in {_OBEY_S:g} s, so its inspector and its "
        "queues may still hold the tenant"
        for proxy in awaited
    ]
    return len({proxy.name for proxy in given.keys() - awaited})


class _Post:
    """A proxy's file in one folder. It is held by descriptor, since the folder may be moved."""

    def __init__(self, folder: Path) -> None:
        self.name = f".everytoken-proxy-{secrets.token_hex(8)}"
        with contextlib.ExitStack() as stack:
            self.folder = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, self.folder)
            self.file = self._open(self.name, os.O_RDWR | os.O_CREAT)
            stack.pop_all()
        lock(self.file)

    @property
    def is_deleted(self) -> bool:
        return not os.fstat(self.file).st_nlink

    def is_in(self, folder: Path) -> bool:
        """A copy of it does not count."""
        try:
            return os.path.samestat((folder / self.name).stat(), os.fstat(self.file))
        except (FileNotFoundError, NotADirectoryError):
            return False

    def has_data(self) -> bool:
        return any(name == books.FOLDER or made_at(Path(name)) for name in os.listdir(self.folder))

    def orders(self) -> list[str]:
        return [name for name in os.listdir(self.folder) if name.startswith(f"{self.name}.")]

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name, dir_fd=self.folder)

    def _open(self, name: str, flags: int) -> int:
        return os.open(name, flags, 0o600, dir_fd=self.folder)

    def touch(self, *, oldest_at: float, open_since: float) -> None:
        """Those times are in the file, since a copy may lack the file's own."""
        os.utime(self.file)
        with contextlib.suppress(OSError):
            os.pwrite(
                self.file, b"%*d%*.3f" % (_FIELD_BYTES, oldest_at, _FIELD_BYTES, open_since), 0
            )

    def tell(self, *, is_behind: bool) -> None:
        if is_behind:
            os.close(self._open(self.name + _BEHIND, os.O_WRONLY | os.O_CREAT))
        else:
            self.remove([self.name + _BEHIND])

    def close(self, *, is_behind: bool = False, written: Iterable[stops.Written] = ()) -> None:
        """One that is behind leaves its file, as if it had been killed."""
        with contextlib.suppress(OSError):
            # Of a deleted one, the line would vouch for a folder that was emptied.
            if not (self.is_deleted or is_behind):
                with open(books.STOPPED, "a", opener=self._open) as stopped:
                    stopped.write(stops.line_of(self.name, written))
        with contextlib.suppress(OSError):
            self.remove([*self.orders(), *[self.name] * (not is_behind)])
            self.tell(is_behind=is_behind)
        os.close(self.file)
        os.close(self.folder)


class Warden(Observer):
    """Carries out purges' orders in a proxy. It is to be closed after the observers that write.

    If its file goes, so has whatever would tell of a loss. It then tells the folder that is there.
    """

    takes_other_routes = True

    def __init__(self, folder: Path) -> None:
        self._folder, self._began_at = folder.absolute(), time.time()
        self._observers: Sequence[Observer] = ()
        self._open: set[tuple[str, float]] = set()
        # The oldest arrival that was open at each look, for as long as its trace may be on its way.
        self._oldest: deque[float] = deque(maxlen=int(_LATEST_TRACE_S / _LOOK_EVERY_S))
        self._misdated = (0.0, 0.0)  # the latest minute that the ledger was told of, by each clock
        self._posts: list[_Post] = []  # a purge of a folder that was moved must reach it too
        self._post: _Post | None = None  # the one in `_folder`
        self._has_data = False  # whether that folder ever had any
        self._backlog = books.Backlog(self._folder)
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None

    def start(
        self, observers: Sequence[Observer], *, on_loop: Callable[[Callable[[], None]], object]
    ) -> None:
        """`on_loop` has the event loop call a function, from any thread."""
        self._observers = observers
        with contextlib.suppress(OSError):
            _running_in(self._folder, is_live=True)
            self._keep_posted()
        self._thread = threading.Thread(
            target=self._run, args=(on_loop,), name="warden", daemon=True
        )
        self._thread.start()

    def opened(self, request: OpenRequest, headers: Headers) -> None:
        self._open.add((request.id, request.facts.started_at))

    def ended(self, record: Record) -> None:
        self._compare_clocks(record.started_at + record.duration_s, time.time())
        self._open.discard((record.id, record.started_at))
        self._has_data = True

    def _compare_clocks(self, ours: float, systems: float) -> None:
        """A proxy's clock never steps, so a request may be billed to another day than it was of."""
        minutes = ours // _MINUTE_S, systems // _MINUTE_S
        if abs(systems - ours) > _MINUTE_S and minutes != self._misdated:
            self._misdated = minutes
            first_at = min([ours, *(at for _, at in self._open)]) + min(0, systems - ours)
            last_at = (max(minutes) + 1) * _MINUTE_S
            self._backlog.lose(books.Loss(books.CLOCK, "set", 1, first_at, last_at))

    def close(self) -> None:
        self._closing.set()
        if self._thread:
            self._thread.join(_CLOSE_S)

    def _keep_posted(self) -> None:
        if self._post and not self._post.is_in(self._folder):
            if self._has_data:
                self._backlog.lose(books.removed("traces", self._post.name))
            self._post, self._has_data = None, False
        for post in list(self._posts):
            if post.is_deleted and post is not self._post:
                self._posts.remove(post)
                post.close()
        arrivals = [at for _, at in self._open.copy()]  # first, since they go from here to a writer
        arrivals += [each.unwritten_since for each in self._observers]
        self._oldest.append(min([time.time(), *arrivals]))
        lately = min(islice(reversed(self._oldest), _WRITING_LOOKS))
        try:
            if not self._post:
                self._post = _Post(self._folder)
                self._posts.append(self._post)
                _note_start(self._folder, self._post.name)
        finally:  # the folder may have been moved, and its posts with it
            for post in self._posts:
                post.touch(oldest_at=min(self._oldest), open_since=lately)
        if not self._has_data and self._post.has_data():
            self._has_data = True
        self._backlog.enter()

    @property
    def _is_any_behind(self) -> bool:
        return any(each.is_behind for each in self._observers)

    def _run(self, on_loop: Callable[[Callable[[], None]], object]) -> None:
        while not self._closing.wait(_LOOK_EVERY_S):
            with contextlib.suppress(OSError):  # the folder is gone, until a trace makes it anew
                self._keep_posted()
            for post in self._posts:
                try:
                    if (orders := post.orders()) and self._obey(orders, on_loop):
                        post.remove(orders)
                    post.tell(is_behind=self._is_any_behind)
                except OSError:
                    continue  # the order stays, so its purge fails
        with contextlib.suppress(OSError):
            self._keep_posted()
        if self._post:
            with contextlib.suppress(OSError):
                books.keep_stops(self._folder)
        while self._posts:
            post = self._posts.pop()
            written = stops.written_in(self._folder, self._began_at) if post is self._post else ()
            post.close(is_behind=self._is_any_behind, written=written)

    def _obey(self, orders: list[str], on_loop: Callable[[Callable[[], None]], object]) -> bool:
        hashes: dict[tuple[str, str], set[str]] = {}
        for salt, usage, hashed in (n.split(".")[2:] for n in orders if n.count(".") == 4):
            hashes.setdefault((salt, usage), set()).add(hashed)
        purges = [
            Purge(
                is_theirs=partial(_is_among, salt, some),
                keeps_usage=usage == "keep",
                lot_bits=int(usage) if usage.isdecimal() else 8,
            )
            for (salt, usage), some in hashes.items()
        ]
        erased = threading.Event()

        def erase() -> None:
            for purge in purges:
                with_open = purge._replace(open_requests=frozenset(self._open))
                for observer in self._observers:
                    observer.erase(with_open)
            erased.set()

        try:
            on_loop(erase)
        except RuntimeError:  # the loop has closed, and the proxy is about to let go of its file
            return False
        if not erased.wait(_OBEY_S):
            return False
        for purge in purges:
            for observer in self._observers:
                observer.settle(purge)
        _log.warning("forgot a tenant, for `everytoken purge`")
        return True
