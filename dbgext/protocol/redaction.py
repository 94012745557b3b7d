"""Keeping secrets on the rank."""

import re
from collections.abc import Mapping

REDACTED = "<redacted>"
_SECRET_NAME = re.compile(
    r"token|secret|passw|credential|auth|cookie|private|api_?key|(^|[\W_])(key|pass|pwd)s?($|[\W_])", re.I
)
_SECRET_PART = re.compile(r"(?<=://)[^/\s@]+(?=@)|(?<=[?&;,\s])\w*(token|secret|passw|key|sig)\w*=[^&;,\s]+", re.I)
_LIKE_A_KEY = re.compile(r"(?![/.]|[\d.]+$)(?=.*\d|.{16})\S{8,}")  # No path, number or short word.
_SECRET_IN_A_LINE = re.compile(
    r"((?:token|secret|password|api.?key|access.key)[\"']?(?:=|: ?)[\"']?"
    r"|--[\w-]{0,30}(?:token|secret|password|key) |bearer )[^\s\"',]{8,}|\b(?:hf_|sk-|ghp_)[\w-]{16,}",
    re.I,
)


def redact_line(line: str) -> str:
    """Of a log, which may echo a command or a configuration."""
    return _SECRET_IN_A_LINE.sub(rf"\1{REDACTED}", _SECRET_PART.sub(REDACTED, f" {line}")).removeprefix(" ")


def redact(name: str, value: str) -> str:
    """A value whose name suggests a secret, and the credentials in any URL."""
    return REDACTED if _SECRET_NAME.search(name) else _SECRET_PART.sub(REDACTED, value)


def secrets_in(environ: Mapping[str, str]) -> list[str]:
    """The values that would be redacted and look like keys, so that they can be taken out of any text."""
    named = (value for name, value in environ.items() if _SECRET_NAME.search(name))
    return sorted(filter(_LIKE_A_KEY.fullmatch, named), key=len, reverse=True)
