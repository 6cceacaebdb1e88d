"""Whose request it is: its tenant, its session, and the labels of the proxy that served it."""

import contextlib
import hashlib
import hmac
import json
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field

from everytoken.errors import UserError
from everytoken.export.safe_text import looks_secret, without_credentials
from everytoken.meter.keys import KEY_HEADERS, key_in
from everytoken.meter.observer import Headers
from everytoken.relay.headers import find, is_credential
from everytoken.wire.reading import name_in

_LONGEST_NAME = 128
_HASH_DIGITS = 16
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_LABEL_NAME = re.compile(r"[A-Za-z_][\w.-]{0,63}", re.ASCII)
_SECRET_HEADERS = (*KEY_HEADERS, b"proxy-authorization", b"cookie")
# Ours, Claude Code's, Codex's, and that of older versions of Codex.
_SESSION_HEADERS = (b"x-session-id", b"x-claude-code-session-id", b"session-id", b"session_id")
_OLD_CLAUDE_CODE_USER = re.compile(r"user_([^_]+)_account_([^_]*)_session_(.+)")


def capped(name: str | None) -> str | None:
    """Two long names stay two: the end of each gives way to its hash."""
    if not name or len(name) <= _LONGEST_NAME:
        return name or None
    digest = hashlib.sha256(name.encode()).hexdigest()[:_HASH_DIGITS]
    return f"{name[: _LONGEST_NAME - _HASH_DIGITS - 1]}~{digest}"


def _header(headers: Headers, name: bytes) -> str | None:
    return (find(headers, name) or b"").decode(errors="backslashreplace").strip()


def _user_and_session(user: str | None) -> tuple[str | None, str | None]:
    """Claude Code packs a device, an account and a session into its user, as JSON or as words."""
    if user and (found := _OLD_CLAUDE_CODE_USER.fullmatch(user)):
        return found[2] or found[1], found[3]
    if user and user.startswith("{"):
        with contextlib.suppress(ValueError, RecursionError):
            parts = json.loads(user)
            if device := name_in(parts.get("device_id")):
                return name_in(parts.get("account_uuid")) or device, name_in(
                    parts.get("session_id")
                )
    return user, None


def parse_tenant(source: str | None) -> str | None:
    if source in (None, "key", "user"):
        return source
    kind, _, name = str(source).lower().partition(":")
    if kind != "header" or not _HEADER_NAME.fullmatch(name):
        raise UserError(f"--tenant {source!r} is none of header:NAME, key and user")
    if name.encode() in _SECRET_HEADERS:
        raise UserError(f"--tenant {source} would store a credential: use --tenant key")
    return f"header:{name}"


def parse_labels(labels: Iterable[str]) -> dict[str, str] | None:
    parsed: dict[str, str] = {}
    for label in labels:
        name, _, value = label.partition("=")
        if not (_LABEL_NAME.fullmatch(name) and value.isprintable() and 0 < len(value) <= 256):
            raise UserError(
                f"--label {label!r} is not NAME=VALUE, such as replica=a, with a value of at most"
                " 256 printable characters"
            )
        if "://" in value:
            value = without_credentials(value)
        if looks_secret(value):
            raise UserError(f"--label {name} would store a credential")
        if parsed.setdefault(name, value) != value:
            raise UserError(f"--label gives {name} two values")
    return parsed or None


@dataclass(frozen=True, kw_only=True)
class Identity:
    tenant_source: str | None = None  # as `parse_tenant` gives it
    secret: bytes = field(default=b"", repr=False)
    keeps_sessions: bool = False
    labels: dict[str, str] | None = None
    instance: str = field(default_factory=lambda: secrets.token_hex(6))

    def _hash_of(self, key: bytes) -> str:
        digest = hmac.digest(self.secret, b"tenant\0" + key, "sha256")
        return f"key-{digest.hex()[:_HASH_DIGITS]}"

    def _kept(self, name: str | None, headers: Headers) -> str | None:
        """A name that is a credential is hashed as a key."""
        if not name:
            return None
        if "://" in name:
            name = without_credentials(name)
        if is_credential(name, headers):
            sent = name.encode(errors="replace")
            return self._hash_of(key_in([(b"authorization", sent)]) or sent)
        return capped(name)

    def tenant_of_headers(self, headers: Headers) -> str | None:
        source = self.tenant_source
        if source == "key" and (key := key_in(headers)):
            return self._hash_of(key)
        if source and source.startswith("header:"):
            return self._kept(_header(headers, source.removeprefix("header:").encode()), headers)
        return None

    def tenant_of_user(self, user: str | None, headers: Headers) -> str | None:
        is_named = self.tenant_source == "user"
        return self._kept(_user_and_session(user)[0], headers) if is_named else None

    def session(self, headers: Headers, in_path: str | None) -> str | None:
        if not self.keeps_sessions:
            return None
        named = filter(None, (_header(headers, name) for name in _SESSION_HEADERS))
        return self._kept(in_path or next(named, None), headers)

    def session_of_user(self, user: str | None, headers: Headers) -> str | None:
        return self._kept(_user_and_session(user)[1], headers) if self.keeps_sessions else None
