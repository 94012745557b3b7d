"""The little of HTTP/1.1 that both ends speak: one message for each connection, with a stated length."""

from typing import NamedTuple

MAX_HEAD_BYTES = 16 * 1024


class WireError(ValueError):
    """The peer does not speak HTTP, or sends more than is allowed."""


class Head(NamedTuple):
    start: list[str]  # The words of the request line or status line.
    headers: dict[str, str]  # Names in lower case.
    body_start: int
    body_length: int


def parse_head(data: bytes | bytearray) -> Head | None:
    """The head of a message, or None while it is incomplete."""
    if not data[:1].isalpha() and data:
        raise WireError("it is not HTTP")
    end = data.find(b"\r\n\r\n", 0, MAX_HEAD_BYTES)
    if end < 0:
        if len(data) >= MAX_HEAD_BYTES:
            raise WireError("the head is too long")
        return None
    start_line, *lines = data[:end].decode("latin-1").split("\r\n")
    start = start_line.split(" ", 2)
    if len(start) < 2:
        raise WireError("it is not HTTP")
    headers = {name.strip().lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    length = headers.get("content-length", "0")
    if not (length.isascii() and length.isdigit() and len(length) < 12):
        raise WireError("the length is not a number")
    return Head(start, headers, end + 4, int(length))


def format_message(start_line: str, headers: dict[str, str], body: bytes, follows: int = 0) -> bytes:
    """The caller sends the last bytes of the body, as many as `follows`, by itself."""
    length = len(body) + follows
    fields = {**headers, "Content-Type": "application/json", "Content-Length": length, "Connection": "close"}
    head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    return f"{start_line}\r\n{head}\r\n".encode("latin-1") + body
