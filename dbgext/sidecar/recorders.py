"""The agent's recorder dumps, unpacked and made compact."""

import bisect
from typing import cast

from dbgext.protocol import recorder
from dbgext.protocol.messages.channel import Dumped
from dbgext.protocol.messages.communication import AgentAccount, Communication, Recorded
from dbgext.protocol.pickles import load_plain
from dbgext.protocol.recorder import TorchDump, TorchEntry


def with_recorders(result: Dumped, blob: bytes, last: int | None, raw: bool) -> Communication:
    """Without the recorders' lists of members, which grow with the job: the agent's `groups` are packed."""
    recorders: list[Recorded] = []
    barriers = result.pop("barriers")
    for length in result.pop("dump_lengths"):
        dump = cast(TorchDump, load_plain(blob[:length]))
        dump["pg_config"] = {}
        if "gloo" in result["hooked"] and not recorders and not raw:
            dump["entries"] = _as_gloo_numbered_them(dump.get("entries", []), barriers)
        recorders.append(recorder.compact(dump, last, raw))
        blob = blob[length:]
    account: AgentAccount = result
    return {**account, "recorders": recorders}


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
