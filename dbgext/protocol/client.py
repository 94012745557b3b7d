"""Signed calls of one handler on many sidecars."""

import json
import os
import time
from collections.abc import Sequence
from functools import partial

from dbgext.protocol import signing
from dbgext.protocol.fanout import INTERRUPTED, Progress, Request, Response, fan_out, stream
from dbgext.protocol.registry import Process, process_from
from dbgext.protocol.replies import Answer, Json, Replies
from dbgext.protocol.wire import format_message

WRONG_SECRET = (
    "it refused the key or token. Use the same DBGEXT_TOKEN as the job, or unset it and use the job's DBGEXT_DIR"
)

ANOTHER_PROCESS = "its port now belongs to another process"


def _how(outcome: Response | str) -> str:
    if isinstance(outcome, Response) or not outcome.startswith("cannot connect"):
        return "ok"
    return "refused" if outcome.endswith("refused") else "dropped" if outcome.endswith("no answer") else "unreachable"


class Client:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._clock_offsets: dict[str, float] = {}

    def ask(
        self,
        processes: Sequence[Process],
        handler: str,
        params: Json | list[Json],
        timeout: float,
        progress: Progress | None = None,
    ) -> Replies:
        """`params` is the same for all, or a list with each one's."""
        replies = Replies()
        started = time.monotonic()

        def encode(values: Json) -> bytes:
            # The sidecar stops waiting a little before we do, so that its reason arrives.
            return json.dumps({**values, "timeout": max(timeout * 0.8, timeout - 1)}).encode()

        bodies = list(map(encode, params)) if isinstance(params, list) else [encode(params)] * len(processes)
        path, todo = f"/handler/{handler}", list(zip(processes, bodies, strict=True))
        for may_retry in (True, False):
            out_of_step = self._exchange(todo, path, timeout, progress, replies)
            if not (todo := out_of_step):
                break
            if not may_retry:
                replies.failures |= {process.rank: "its clock and ours do not agree" for process, _ in todo}
        replies.answers.sort(key=lambda answer: answer.rank)
        replies.failures = dict(sorted(replies.failures.items()))
        replies.span = time.monotonic() - started
        return replies

    def _exchange(
        self, todo: list[tuple[Process, bytes]], path: str, timeout: float, progress: Progress | None, replies: Replies
    ) -> list[tuple[Process, bytes]]:
        """Replies are read as they come, so that they do not pile up. Returns those refused for their time alone."""
        out_of_step, prefix = [], os.urandom(16).hex()

        def take(index: int, outcome: Response | str) -> None:
            process = todo[index][0]
            read = outcome if isinstance(outcome, str) else self._read(process, f"{prefix}{index}", outcome)
            if isinstance(read, Answer):
                replies.add_answer(read)
            elif read is None:
                out_of_step.append(todo[index])
            else:
                replies.failures[process.rank] = read
                replies.refusals += isinstance(outcome, Response) and outcome.status in (401, 403, 404)
                replies.interrupted |= read == INTERRUPTED

        requests = [
            Request(*process.endpoint(), partial(self._build, process, path, f"{prefix}{index}", body))
            for index, (process, body) in enumerate(todo)
        ]
        stream(requests, timeout, take, progress)
        return out_of_step

    def identify(self, endpoints: Sequence[tuple[list[str], int]], timeout: float) -> tuple[list[Process], list[str]]:
        """The sidecars that listen there and hold the secret, and why the other endpoints gave none.

        A request must name its process, so this one is refused. The signed refusal says who is there.
        """
        nobody = Process("", "", "", "", "", 0, -1, 0)
        nonces = [os.urandom(16).hex() for _ in endpoints]
        builders = [partial(self._build, nobody, "/handler/ping", nonce, b"{}") for nonce in nonces]
        requests = [Request(*endpoint, build) for endpoint, build in zip(endpoints, builders, strict=True)]
        found, problems = [], []
        for endpoint, nonce, outcome in zip(endpoints, nonces, fan_out(requests, timeout), strict=True):
            read = outcome if isinstance(outcome, str) else self._read(nobody, nonce, outcome)
            if isinstance(outcome, Response) and read == ANOTHER_PROCESS:
                found.append(process_from(json.loads(outcome.body)["process"]))
                found[-1].reached_at = list(endpoint)
            else:
                problems.append(str(read))
        return found, problems

    def reach(self, processes: Sequence[Process], timeout: float) -> list[str]:
        """For each: ok, refused, dropped or unreachable."""
        builders = [partial(self._build, p, "/handler/ping", os.urandom(16).hex(), b"{}") for p in processes]
        requests = [Request(*process.endpoint(), build) for process, build in zip(processes, builders, strict=True)]
        return [_how(outcome) for outcome in fan_out(requests, timeout)]

    def _build(self, process: Process, path: str, nonce: str, body: bytes) -> bytes:
        envelope = {
            "job": process.job,
            "attempt": process.attempt,
            "ranks": str(process.rank),
            "process": process.address_label,
            "nonce": nonce,
            "expires": time.time() + self._clock_offsets.get(process.host, 0.0) + signing.LIFETIME_S,
        }
        headers = signing.seal(self._secret, signing.request_context("POST", path), envelope, body)
        return format_message(f"POST {path} HTTP/1.1", {"Host": "dbgext", **headers}, body)

    def _read(self, process: Process, nonce: str, response: Response) -> Answer | str | None:
        """The answer, the reason for none, or None if the request was refused for its time alone."""
        envelope = signing.unseal(self._secret, signing.reply_context(response.status, nonce), response.headers)
        if envelope is None or not signing.covers(envelope, response.body):
            return WRONG_SECRET if response.status == 401 else "something else answers on its port, without the key"
        # Like NTP: the time that the handler took does not enter the estimate.
        offset = (envelope["received"] - response.sent + envelope["sent"] - response.received) / 2
        body = json.loads(response.body)
        if response.status == 200:
            error = abs(response.received - response.sent - (envelope["sent"] - envelope["received"])) / 2
            return Answer(process.rank, process.host, process.pid, body, *(() if process.is_local else (offset, error)))
        if body.get("clock"):
            self._clock_offsets[process.host] = offset
            return None
        return str(body.get("error"))
