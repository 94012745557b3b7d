"""The agent's recorder dumps, unpacked and made compact."""

import bisect

from dbgext.protocol import recorder
from dbgext.protocol.pickles import load_plain
from dbgext.protocol.replies import Json


def with_recorders(result: Json, blob: bytes, last: int | None, raw: bool) -> Json:
    """Without the recorders' lists of members, which grow with the job: the agent's `groups` are packed."""
    recorders: list[Json] = []
    barriers = result.pop("barriers")
    for length in result.pop("dump_lengths"):
        dump = load_plain(blob[:length]) | {"pg_config": {}}
        if "gloo" in result["hooked"] and not recorders and not raw:
            dump["entries"] = _as_gloo_numbered_them(dump.get("entries", []), barriers)
        recorders.append(recorder.compact(dump, last, raw))
        blob = blob[length:]
    return result | {"recorders": recorders}


def _as_gloo_numbered_them(entries: list[Json], barriers: dict[str, tuple[int, list[float]]]) -> list[Json]:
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
