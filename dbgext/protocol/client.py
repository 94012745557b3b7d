"""Signed calls of one handler on many sidecars."""

import json
import os
import time
from collections.abc import Sequence
from functools import partial
from typing import cast

from dbgext.protocol import signing
from dbgext.protocol.failures import INTERRUPTED, NO_CONNECTION, Code, Failure
from dbgext.protocol.fanout import Progress, Request, Response, fan_out_whole, stream
from dbgext.protocol.handlers import PING, Query, Reply
from dbgext.protocol.messages.common import Envelope, Params, Refusal
from dbgext.protocol.messages.peers import DigestReply
from dbgext.protocol.process import Process, process_from
from dbgext.protocol.replies import Answer, Check, Replies, trusting
from dbgext.protocol.text import one_line
from dbgext.protocol.wire import format_message

WRONG_SECRET = Failure(
    Code.WRONG_SECRET,
    "it refused the key or token. Use the same DBGEXT_TOKEN as the job, or unset it and use the job's DBGEXT_DIR",
)
_WITHOUT_KEY = Failure(Code.FOREIGN, "something else answers on its port, without the key")
_OUT_OF_STEP = Failure(Code.CLOCK, "its clock and ours do not agree")


class Client:
    def __init__(self, secret: bytes, check: Check = trusting) -> None:
        self.check = check
        self._secret = secret
        self._clock_offsets: dict[str, float] = {}

    def ask(
        self,
        processes: Sequence[Process],
        query: Query[Reply],
        timeout: float,
        progress: Progress | None = None,
        own_params: Sequence[Params] = (),
    ) -> Replies[Reply]:
        """`own_params` has each process's, in place of the query's."""
        replies: Replies[Reply] = Replies()
        started = time.monotonic()

        def encode(values: Params) -> bytes:
            # The sidecar stops waiting a little before we do, so that its reason arrives.
            timed: Params = {**values, "timeout": max(timeout * 0.8, timeout - 1)}
            return json.dumps(timed).encode()

        bodies = list(map(encode, own_params)) or [encode(query.params)] * len(processes)
        todo = list(zip(processes, bodies, strict=True))
        for _ in range(2):  # A refusal for the time alone tells the host's clock.
            if todo:
                todo = self._exchange(todo, query, timeout, progress, replies)
        replies.failures |= {process.rank: _OUT_OF_STEP for process, _ in todo}
        replies.answers.sort(key=lambda answer: (answer.rank, answer.host, answer.pid))  # Two may claim one rank.
        replies.failures = dict(sorted(replies.failures.items()))
        replies.span = time.monotonic() - started
        return replies

    def _exchange(
        self,
        todo: list[tuple[Process, bytes]],
        query: Query[Reply],
        timeout: float,
        progress: Progress | None,
        replies: Replies[Reply],
    ) -> list[tuple[Process, bytes]]:
        """Replies are read as they come, so that they do not pile up. Returns those refused for their time alone."""
        out_of_step, prefix = [], os.urandom(16).hex()

        def take(index: int, outcome: Response | Failure) -> None:
            process = todo[index][0]
            read = self._read(process, f"{prefix}{index}", outcome, query.reply)
            if read is _OUT_OF_STEP:
                out_of_step.append(todo[index])
            elif isinstance(read, Failure):
                replies.failures[process.rank] = read
                replies.refusals += isinstance(outcome, Response) and outcome.status in (401, 403, 404)
                replies.interrupted |= read == INTERRUPTED
            elif query.reply is DigestReply:
                replies.add_digest(cast(Answer[DigestReply], read))
            else:
                replies.answers.append(read)

        requests = [
            Request(*process.endpoint(), partial(self._build, process, query.name, f"{prefix}{index}", body))
            for index, (process, body) in enumerate(todo)
        ]
        stream(requests, timeout, take, progress)
        return out_of_step

    def identify(
        self, endpoints: Sequence[tuple[list[str], int]], timeout: float
    ) -> tuple[list[Process], list[Failure]]:
        """The sidecars that listen there and hold the secret, and why the other endpoints gave none.

        A request must name its process, so this one is refused. The signed refusal says who is there.
        """
        nobody = Process("", "", "", "", "", 0, -1, 0)
        nonces = [os.urandom(16).hex() for _ in endpoints]
        builders = [partial(self._build, nobody, PING.name, nonce, b"{}") for nonce in nonces]
        requests = [Request(*endpoint, build) for endpoint, build in zip(endpoints, builders, strict=True)]
        found, problems = [], []
        for endpoint, nonce, outcome in zip(endpoints, nonces, fan_out_whole(requests, timeout), strict=True):
            read = self._read(nobody, nonce, outcome, PING.reply)
            problem = read if isinstance(read, Failure) else _WITHOUT_KEY
            if isinstance(outcome, Response) and problem.code == Code.OTHER_PROCESS:
                found.append(process_from(self.check(json.loads(outcome.body), Refusal)["process"]))
                found[-1].reached_at = endpoint
            else:
                problems.append(problem)
        return found, problems

    def ping(self, processes: Sequence[Process], timeout: float) -> list[Code | None]:
        """For each, why its sidecar did not answer, or None if it did, whatever its clock."""
        nonces = [os.urandom(16).hex() for _ in processes]
        requests = [
            Request(*process.endpoint(), partial(self._build, process, PING.name, nonce, b"{}"))
            for process, nonce in zip(processes, nonces, strict=True)
        ]
        outcomes = fan_out_whole(requests, timeout)
        read = map(partial(self._read, kind=PING.reply), processes, nonces, outcomes)
        return [None if isinstance(each, Answer) or each is _OUT_OF_STEP else each.code for each in read]

    def reach(self, processes: Sequence[Process], timeout: float) -> list[str]:
        """For each: ok, refused, dropped or unreachable."""
        return [code.value if code in NO_CONNECTION else "ok" for code in self.ping(processes, timeout)]

    def _build(self, process: Process, handler: str, nonce: str, body: bytes) -> bytes:
        path = f"/handler/{handler}"
        envelope: Envelope = {
            "job": process.job,
            "attempt": process.attempt,
            "ranks": str(process.rank),
            "process": process.address_label,
            "nonce": nonce,
            "expires": time.time() + self._clock_offsets.get(process.host, 0.0) + signing.LIFETIME_S,
        }
        headers = signing.seal(self._secret, signing.request_context("POST", path), envelope, body)
        return format_message(f"POST {path} HTTP/1.1", {"Host": "dbgext", **headers}, body)

    def _read(
        self, process: Process, nonce: str, response: Response | Failure, kind: type[Reply]
    ) -> Answer[Reply] | Failure:
        if isinstance(response, Failure):
            return response
        envelope = signing.unseal(self._secret, signing.reply_context(response.status, nonce), response.headers)
        if envelope is None or not signing.covers(envelope, response.body):
            return WRONG_SECRET if response.status == 401 else _WITHOUT_KEY
        # Like NTP: the time that the handler took does not enter the estimate.
        offset = (envelope["received"] - response.sent + envelope["sent"] - response.received) / 2
        error = abs(response.received - response.sent - (envelope["sent"] - envelope["received"])) / 2
        try:
            text_length = len(response.body) - envelope.get("attached", 0)
            parsed = json.loads(response.body[:text_length])
            if response.status == 200:
                clock = (0.0, 0.0) if process.is_local else (offset, error)
                attached = memoryview(response.body)[text_length:] if envelope.get("attached") else b""
                return Answer(process.rank, process.host, process.pid, self.check(parsed, kind), *clock, attached)
            refusal = self.check(parsed, Refusal)
        except ValueError as problem:
            return not_understood(problem)
        if refusal.get("clock"):
            self._clock_offsets[process.host] = offset
            return _OUT_OF_STEP
        return Failure(Code.OTHER_PROCESS if refusal.get("process") else Code(refusal.get("code")), refusal["error"])


def not_understood(problem: ValueError) -> Failure:
    why = one_line(str(problem), 120)
    return Failure(Code.UNREADABLE, f"its reply is not understood ({why}). Use the job's version of dbgext")
