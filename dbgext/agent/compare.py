"""The rank's part of `compare`: digests of a value, while the training thread waits at an agreed step."""

import contextlib
import hashlib
import itertools
import math
import sys
import time
from typing import cast

from dbgext.agent import (
    appointments,
    calls,
    captures,
    evaluate,
    groups,
    leaves,
    models,
    steps,
    tensors,
    timeouts,
    torch_api,
    values,
)
from dbgext.agent.fingerprints import Fingerprinter
from dbgext.agent.notices import notice
from dbgext.agent.torch_types import Module, Stream, Tensor
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.limits import MAX_COMPARED_ENTRIES, MAX_PAUSE_S
from dbgext.protocol.messages.comparing import CompareParams, CompareReply, Entry
from dbgext.protocol.numbers import as_number
from dbgext.protocol.text import one_line

_DRAIN_S = 3.0  # For a device to catch up with its host.
_POLL_S = 0.002
_BUSY_DEVICE = "its GPU has work that does not end, and reading would wait for that"


class _UnreadError(Exception):
    pass


def compare(params: CompareParams) -> CompareReply:
    notice(f"{one_line(params['user'])} compares an expression on rank {params['rank']}")
    roots = models.find() if torch_api.is_available() else []
    if (at := params["at"]) is None:
        return _read_in_place(params, roots)
    shortest_timeout = min(timeouts.usual_timeouts().values(), default=math.inf)
    visit = appointments.Visit(at["unit"], at["count"], min(MAX_PAUSE_S, shortest_timeout / 2))
    with appointments.book(visit):
        # At that very count, the rank may be past the first of its optimizers.
        is_ahead = steps.pace()["count"] >= at["count"]
        if is_ahead or not visit.arrived.wait(at["wait"]) or visit.arrived_at is None:
            return {"missed": True}
        deadline = visit.arrived_at + visit.longest_pause
        reply = _Reader(deadline, visit.stream, is_held=True).read(params, roots)
        reply |= {"unit": at["unit"], "count": at["count"], "issued": _collectives_issued()}
        return {**reply, "has_moved": False, "paused": min(time.monotonic(), deadline) - visit.arrived_at}


def _read_in_place(params: CompareParams, roots: list[Module]) -> CompareReply:
    before, issued = steps.pace(), groups.issued_count()
    reply = _Reader(time.monotonic() + params["timeout"] / 2, None, is_held=False).read(params, roots)
    has_moved = (steps.pace()["count"], groups.issued_count()) != (before["count"], issued)
    return {**reply, "unit": before["unit"], "count": before["count"], "has_moved": has_moved, "paused": 0.0}


def _collectives_issued() -> dict[str, int]:
    if calls.transfer_count():
        return {}
    return {f"{group['name']} {group['members']}": group["issued"] for group in groups.describe()["groups"]}


class _Reader:
    def __init__(self, deadline: float, stream: Stream | None, is_held: bool) -> None:
        self._deadline, self._stream, self._is_held = deadline, stream, is_held
        self._fingerprinter = Fingerprinter(self._check_time)
        self._is_idle: dict[object, bool] = {}
        self._weights: dict[int, models.Weight] = {}
        self._by_address: dict[int, models.Weight] = {}

    def read(self, params: CompareParams, roots: list[Module]) -> CompareReply:
        try:
            value = evaluate.value_of(params["expression"], evaluate.find_frame(params["frame"]))
        except BaseException as error:
            return {"error": str(error) if isinstance(error, DbgextError) else values.describe_error(error)}
        if self._is_held and time.monotonic() > self._deadline:
            return {"error": f"the expression took longer than the {MAX_PAUSE_S:g} s that a pause may last"}
        self._learn_weights(roots)
        found = list(itertools.islice(leaves.find(value, self._weights), MAX_COMPARED_ENTRIES + 1))
        if len(found) > MAX_COMPARED_ENTRIES:
            return {"error": f"it has over {MAX_COMPARED_ENTRIES:,} entries, which is the limit. Name a part of it"}
        return {"entries": [self._entry(leaf) for leaf in found]}

    def _learn_weights(self, roots: list[Module]) -> None:
        """By address too: a state dict holds other tensors over the same memory."""
        self._weights = models.weights_in(roots)
        for weight in self._weights.values():
            for tensor in (weight.tensor, weight.tensor.grad):
                if tensor is not None and (data := tensors.local_data(tensor)) is not None:
                    self._by_address.setdefault(data.data_ptr(), weight)
        self._by_address.pop(0, None)

    def _entry(self, leaf: leaves.Leaf) -> Entry:
        value = _as_tensor(leaf.value)
        entry: Entry = {"name": values.cut(leaf.name, 300), "form": type(value).__name__}
        if leaf.is_buffer:
            entry["is_buffer"] = True
        if (peers := self._peers(leaf)) is not None:
            entry["peers"] = peers
        try:
            if tensors.is_tensor(value):
                self._add_tensor(entry, cast(Tensor, value))
            else:
                _add_plain(entry, value)
        except _UnreadError as why:
            entry["unread"] = str(why)
        return entry

    def _peers(self, leaf: leaves.Leaf) -> str | None:
        for tensor in (each for each in (leaf.value, leaf.like) if tensors.is_tensor(each)):
            data = tensors.local_data(tensor)
            weight = self._weights.get(id(tensor)) or self._by_address.get(0 if data is None else data.data_ptr())
            if weight and weight.wrapper:
                return weight.replicas
            holders = models.shard_holders(cast(Tensor, tensor), with_outer_dims=True)
            if (peers := holders if holders is not None else weight and weight.replicas) is not None:
                return peers
        return None

    def _add_tensor(self, entry: Entry, tensor: Tensor) -> None:
        data = tensors.local_data(tensor, may_be_empty=True)
        shape = list(tensor.shape if data is None else data.shape)
        entry["form"] = f"{str(tensor.dtype).removeprefix('torch.')}{shape}"
        self._check_time()
        if data is None:
            raise _UnreadError("it is no plain, dense tensor")
        if not data.numel():
            entry["digest"] = ""
            return
        if not data.is_cpu and not self._has_caught_up(data):
            raise _UnreadError(_BUSY_DEVICE)
        data = sys.modules["torch"].view_as_real(data) if data.is_complex() else data
        if (fingerprint := self._fingerprinter.of(data)) is None:
            raise _UnreadError("its memory is freed, as FSDP does between uses")
        entry["digest"], entry["norm"] = fingerprint.digest, as_number(fingerprint.norm)
        entry["sketch"] = list(map(as_number, fingerprint.sketch))
        if data.numel() == 1 and (copy := tensors.plain_data(data, 1)) is not None:
            entry["shown"] = f"{copy.item():.9g}"

    def _check_time(self) -> None:
        if time.monotonic() > self._deadline:
            limit = f"a pause may last {MAX_PAUSE_S:g} s" if self._is_held else "the time ran out"
            raise _UnreadError(f"{limit}. Name a smaller part")

    def _has_caught_up(self, data: Tensor) -> bool:
        """Whether its device has done all that it was given. Asking does not wait."""
        if data.device not in self._is_idle:
            if captures.is_under_way():
                return False
            stream = self._stream
            if data.device.type == "cuda" and getattr(stream, "device", None) != data.device:
                stream = sys.modules["torch.cuda"].default_stream(data.device)
            until = min(time.monotonic() + _DRAIN_S, self._deadline) if self._is_held else 0.0
            while stream and not stream.query() and time.monotonic() < until:
                time.sleep(_POLL_S)
            is_idle = stream is not None and stream.query()
            self._is_idle[data.device] = is_idle and (self._is_held or not timeouts.operations_in_flight())
        return self._is_idle[data.device]


def _as_tensor(value: object) -> object:
    if type(value).__module__ == "numpy" and "torch" in sys.modules:
        with contextlib.suppress(TypeError, ValueError, AttributeError):
            is_shared = type(value).__name__ == "ndarray" and getattr(value, "flags").carray  # noqa: B009
            return sys.modules["torch"].as_tensor(value if is_shared else getattr(value, "copy")())  # noqa: B009
    return value


def _add_plain(entry: Entry, value: object) -> None:
    if leaves.is_plain(value):
        text = repr(sorted(map(repr, value)) if isinstance(value, (set, frozenset)) else value)
    elif (text := values.glance(value)) == f"<{type(value).__name__}>":
        raise _UnreadError(f"a {type(value).__name__} has no digest. Name its tensors or fields")
    entry["digest"] = hashlib.blake2b(text.encode(errors="replace"), digest_size=8).hexdigest()
    entry["shown"] = one_line(text, 60)
