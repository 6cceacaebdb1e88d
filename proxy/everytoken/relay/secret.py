"""The secret that keys the hashes of tenants and of prompt blocks."""

import contextlib
import os
import secrets
import tempfile
from pathlib import Path

from everytoken.errors import UserError

_VARIABLE = "EVERYTOKEN_SECRET"


def _make(path: Path) -> None:
    """Of two proxies that start together, both end up with the first one's."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        draft.write(f"{secrets.token_hex(32)}\n")
        draft.flush()
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)


def _given() -> bytes:
    return os.fsencode(os.environ.get(_VARIABLE, "")).strip()


def _path() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "everytoken", "secret")


def existing_secret() -> bytes | None:
    """The one that a proxy started here would use. None is made."""
    with contextlib.suppress(OSError):
        return _given() or _path().read_bytes().strip() or None
    return None


def load_secret() -> tuple[bytes, str | None]:
    """The secret, and what the start should say of it."""
    if given := _given():
        return given, None
    path = _path()
    try:
        if is_new := not path.exists():
            _make(path)
        secret = path.read_bytes().strip()
    except OSError as error:
        raise UserError(
            f"cannot keep a secret in {path}: {error.strerror}; set {_VARIABLE}"
        ) from None
    if not secret:
        raise UserError(f"{path} is empty: delete it, or set {_VARIABLE}")
    verb = "made a secret for hashes in" if is_new else "hashes use the secret in"
    return secret, f"{verb} {path}; replicas agree only if they share one, as {_VARIABLE}"
