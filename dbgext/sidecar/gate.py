"""Which requests get in: signed, fresh, not seen before, and meant for this very process."""

import json
import time
from dataclasses import asdict
from typing import NamedTuple, TypeAlias

from dbgext.protocol import signing
from dbgext.protocol.failures import Code
from dbgext.protocol.messages.common import Envelope, Refusal
from dbgext.protocol.process import Process
from dbgext.protocol.wire import Head, format_message

MAX_BODY_BYTES = 1024 * 1024
UNAUTHORISED = format_message(
    "HTTP/1.1 401 Unauthorized", {"WWW-Authenticate": "HMAC realm=dbgext"}, b'{"error": "not signed"}'
)
_CLOCK_SLACK_S = 30.0


Objection: TypeAlias = tuple[int, Refusal]  # With its HTTP status.


class Ticket(NamedTuple):
    """A request whose head a holder of the secret signed."""

    path: str
    envelope: Envelope
    received: float


class Gate:
    def __init__(self, secret: bytes, process: Process) -> None:
        self._secret, self._process = secret, process
        self._opened = time.time()
        self._nonces: dict[str, float] = {}
        self._purge_at = 1024

    def admit(self, head: Head) -> Ticket | None:
        """Decided on the head alone, so that a stranger cannot make us hold a body."""
        envelope = signing.unseal(self._secret, signing.request_context(*head.start[:2]), head.headers)
        return None if envelope is None else Ticket(head.start[1], envelope, time.time())

    def objection(self, ticket: Ticket) -> Objection | None:
        """Before the body too, or a recorded head could make us hold one. It uses the ticket up."""
        envelope, process, now = ticket.envelope, self._process, time.time()
        if envelope["version"] != signing.VERSION:
            versions = f"it speaks protocol {signing.VERSION}, and this client {envelope['version']}"
            return 400, {"error": f"{versions}. Use the job's version of dbgext", "code": Code.BAD_REQUEST}
        target = envelope["job"], envelope["attempt"], envelope["ranks"], envelope["process"]
        if target != (process.job, process.attempt, str(process.rank), process.address_label):
            return 401, {
                "error": "its port now belongs to another process",
                "code": Code.OTHER_PROCESS,
                "process": asdict(process),
            }
        if envelope["nonce"] in self._nonces:
            return 401, {"error": "the request was replayed", "code": Code.BAD_REQUEST}
        self._remember(envelope["nonce"], envelope["expires"], now)
        # One signed before this sidecar began may have been served by its predecessor.
        signed = envelope["expires"] - signing.LIFETIME_S
        if not max(self._opened, now - signing.LIFETIME_S) <= signed <= now + _CLOCK_SLACK_S:
            return 401, {"error": "the request has expired", "code": Code.CLOCK, "clock": True}
        return None

    def objection_to_body(self, ticket: Ticket, body: bytes) -> Objection | None:
        if signing.covers(ticket.envelope, body):
            return None
        return 401, {"error": "the request was changed on its way", "code": Code.BAD_REQUEST}

    def reply(self, ticket: Ticket, status: int, content: object, attached: bytes = b"") -> bytes:
        """Without the attached bytes, which are to be sent after it."""
        body = json.dumps(content, separators=(",", ":")).encode()
        context = signing.reply_context(status, ticket.envelope.get("nonce", ""))
        times: Envelope = {"received": ticket.received, "sent": time.time()}
        headers = signing.seal(self._secret, context, times, body, attached)
        return format_message(f"HTTP/1.1 {status} {'OK' if status == 200 else 'Refused'}", headers, body, len(attached))

    def _remember(self, nonce: str, expires: float, now: float) -> None:
        self._nonces[nonce] = expires
        if len(self._nonces) >= self._purge_at:
            self._nonces = {seen: end for seen, end in self._nonces.items() if end >= now}
            self._purge_at = max(1024, 2 * len(self._nonces))
