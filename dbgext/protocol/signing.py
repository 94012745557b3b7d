"""HMAC signatures. Each message carries an envelope, which holds the hash of its body, and the envelope's signature."""

import hashlib
import hmac
import json

from dbgext.protocol.messages.common import Envelope

VERSION = 1
LIFETIME_S = 60.0
ENVELOPE_HEADER = "x-dbgext-envelope"
SIGNATURE_HEADER = "x-dbgext-signature"


def request_context(method: str, path: str) -> str:
    return f"request {method} {path}"


def reply_context(status: int, nonce: str) -> str:
    """A reply is tied to its request's nonce, so a recorded one answers nothing else."""
    return f"reply {status} {nonce}"


def seal(secret: bytes, context: str, envelope: Envelope, body: bytes, attached: bytes = b"") -> dict[str, str]:
    """The headers that vouch for a message. What is `attached` follows the body, as a part of it."""
    digest = hashlib.sha256(body)
    digest.update(attached)
    sealed: Envelope = {"version": VERSION, **envelope, "sha256": digest.hexdigest()}
    if attached:
        sealed["attached"] = len(attached)
    text = json.dumps(sealed)
    return {ENVELOPE_HEADER: text, SIGNATURE_HEADER: _signature(secret, context, text)}


def unseal(secret: bytes, context: str, headers: dict[str, str]) -> Envelope | None:
    """The envelope, if a holder of the secret signed it. Nothing is parsed before that is known."""
    text = headers.get(ENVELOPE_HEADER, "")
    if not hmac.compare_digest(headers.get(SIGNATURE_HEADER, "").encode(), _signature(secret, context, text).encode()):
        return None
    envelope: Envelope = json.loads(text)
    return envelope


def covers(envelope: Envelope, body: bytes) -> bool:
    return envelope.get("sha256") == hashlib.sha256(body).hexdigest()


def _signature(secret: bytes, context: str, text: str) -> str:
    return hmac.digest(secret, f"{context}\n{text}".encode(), "sha256").hex()
