"""The agent's recorder dumps, unpacked and made compact."""

import bisect
from typing import cast

from dbgext.protocol import recorder
from dbgext.protocol.messages.channel import BackwardCall, Dumped
from dbgext.protocol.messages.communication import AgentAccount, Communication, Recorded
from dbgext.protocol.pickles import load_plain
from dbgext.protocol.recorder import TorchDump, TorchEntry, TorchFrame

_AUTOGRAD_THREAD = "pt_autograd"


def with_recorders(result: Dumped, blob: bytes, last: int | None, raw: bool) -> Communication:
    """Without the recorders' lists of members, which grow with the job: the agent's `groups` are packed."""
    recorders: list[Recorded] = []
    barriers, backward_calls = result.pop("barriers"), result.pop("backward_calls", [])
    for length in result.pop("dump_lengths"):
        dump = cast(TorchDump, load_plain(blob[:length]))
        dump["pg_config"] = {}
        if "gloo" in result["hooked"] and not recorders and not raw:
            dump["entries"] = _as_gloo_numbered_them(dump.get("entries", []), barriers)
        _add_calls_of_backward(dump.get("entries", []), backward_calls)
        recorders.append(recorder.compact(dump, last, raw))
        blob = blob[length:]
    account: AgentAccount = result
    return {**account, "recorders": recorders}


def _add_calls_of_backward(entries: list[TorchEntry], calls: list[BackwardCall]) -> None:
    """Put the job's call of backward around the frames of what autograd's thread issued for it."""
    times = [call["since"] for call in calls]
    outer: list[list[TorchFrame]] = [
        [{"name": each["function"], "filename": each["file"], "line": each["line"]} for each in call["frames"][::-1]]
        for call in calls
    ]
    for entry in entries if calls else ():
        is_autograds = entry.get("thread_name", "").startswith(_AUTOGRAD_THREAD)
        if is_autograds and (earlier := bisect.bisect(times, entry["time_created_ns"] / 1e9)):
            entry["frames"] = [*entry.get("frames", []), *outer[earlier - 1]]


def _as_gloo_numbered_them(entries: list[TorchEntry], barriers: dict[str, tuple[int, list[float]]]) -> list[TorchEntry]:
    """Where torch records gloo through a hook, it adds sends and receives, and leaves no room for monitored barriers.

    The agent has both, and knows more of them.
    """
    kept = [entry for entry in entries if not entry["is_p2p"]]
    for number, entry in enumerate(kept, entries[0]["record_id"] if entries else 0):
        total, starts = barriers.get(entry["process_group"][0], (0, []))
        later = len(starts) - bisect.bisect(starts, entry["time_created_ns"] / 1e9)
        entry["collective_seq_id"] += 2 * (total - later)
        entry["record_id"], entry["p2p_seq_id"] = number, 0
    return kept
