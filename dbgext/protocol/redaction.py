"""Keeping secrets on the rank."""

import re

REDACTED = "<redacted>"
_SECRET_NAME = re.compile(
    r"token|secret|passw|credential|auth|cookie|private|api_?key|(^|[\W_])(key|pass|pwd)s?($|[\W_])", re.I
)
_SECRET_PART = re.compile(r"(?<=://)[^/\s@]+(?=@)|(?<=[?&;,\s])\w*(token|secret|passw|key|sig)\w*=[^&;,\s]+", re.I)


def redact(name: str, value: str) -> str:
    """A value whose name suggests a secret, and the credentials in any URL."""
    return REDACTED if _SECRET_NAME.search(name) else _SECRET_PART.sub(REDACTED, value)
