"""Reading the traces of several ranks, and putting them on one clock."""

import base64
from functools import partial
from pathlib import Path
from typing import TypeAlias

from dbgext.analysis.speed.breakdown import RankTrace
from dbgext.analysis.speed.recording import Original, Recording
from dbgext.analysis.speed.trace_clocks import collective_ends, offset_between
from dbgext.gathering import windows
from dbgext.gathering.asking import Asker
from dbgext.protocol.errors import DbgextError, Interruption
from dbgext.protocol.failures import INTERRUPTED, Code, Failure
from dbgext.protocol.fanout import Progress
from dbgext.protocol.handlers import Query
from dbgext.protocol.messages.measurements import ProfileReply
from dbgext.protocol.ranksets import name_ranks
from dbgext.protocol.replies import Answer, Replies
from dbgext.sources.trace_files import read_trace
from dbgext.tables.traces import ParsedTrace, parse_trace
from dbgext.views.progress_bar import showing_progress

_Read: TypeAlias = tuple[Answer[ProfileReply], Path | bytes, ParsedTrace]


def record(ask: Asker, query: Query[ProfileReply], ranks: list[int] | None, all_steps: bool) -> Recording:
    """Profile a running job, or read the traces that one left."""
    replies = windows.measure(ask, query, ranks)
    with showing_progress("traces") as progress:
        recording = read_recording(replies, ask.is_running, all_steps, progress)
    recording.source = ask.source
    return recording


def read_recording(replies: Replies[ProfileReply], is_live: bool, all_steps: bool, progress: Progress) -> Recording:
    recording = Recording(dict(replies.failures))
    read: list[_Read] = []
    is_interrupted = False
    for done, answer in enumerate(sorted(replies.answers, key=lambda answer: answer.rank)):
        content = base64.b64decode(answer.body.get("trace", "")) if is_live else Path(answer.body["path"])
        try:
            if is_interrupted:
                raise KeyboardInterrupt
            progress(done, len(replies.answers))
            read.append((answer, content, parse_trace(read_trace(content))))
        except DbgextError as error:
            why = f"{content.name}: {error}" if isinstance(content, Path) else str(error)
            recording.failures[answer.rank] = Failure(Code.UNREADABLE, why)
        except KeyboardInterrupt:
            is_interrupted, recording.failures[answer.rank] = True, INTERRUPTED
    if not read:
        if is_interrupted:
            raise Interruption
        if not is_live:
            raise DbgextError(f"No profiler trace can be read. {list(recording.failures.values())[-1]}.")
        return recording

    # Whole microseconds since 1970 use up a float's digits, so differences are taken before anything is added.
    first = read[0][2]
    starts = [(parsed.base_us - first.base_us) + (parsed.first_us - first.first_us) for _, _, parsed in read]
    leads, recording.alignment = _measured_leads(read) if is_live else _inferred_leads(read, starts)
    starts = [start - lead for start, lead in zip(starts, leads, strict=True)]
    for (answer, content, parsed), start in zip(read, starts, strict=True):
        start -= min(starts)
        shift = start - parsed.first_us
        parsed.events["start_us"] += start
        window = None
        if times := answer.body.get("window"):
            window = (times[0] * 1e6 - parsed.base_us + shift, times[1] * 1e6 - parsed.base_us + shift)
        thread = str(answer.body["thread"]) if "thread" in answer.body else None
        recording.traces.append(RankTrace(answer.rank, parsed.events, thread, window, all_steps))
        recording.originals.append(
            Original(answer.rank, answer.host or parsed.host, partial(read_trace, content), shift)
        )
        for note in answer.body.get("notes", []):
            recording.notes.setdefault(note, []).append(answer.rank)
    return recording


def _measured_leads(read: list[_Read]) -> tuple[list[float], str]:
    answers = [answer for answer, _, _ in read]
    errors = sorted({answer.host: answer.clock_error for answer in answers}.values())
    words = f"Clocks are aligned by timed requests to each host, to within {sum(errors[-2:]) * 1000:.2f} ms."
    return [answer.clock_offset * 1e6 for answer in answers], words if len(errors) > 1 else "All ranks share one clock."


def _inferred_leads(read: list[_Read], starts: list[float]) -> tuple[list[float], str]:
    hosts = [parsed.host or answer.rank for answer, _, parsed in read]
    if len(set(hosts)) == 1:
        return [0.0] * len(read), "All ranks share one clock." if len(read) > 1 else ""
    reference = collective_ends(read[0][2].events)
    found = {hosts[0]: (0.0, 0.0)}
    for host, (_, _, parsed), start in zip(hosts, read, starts, strict=True):
        if host not in found and (offset := offset_between(reference, collective_ends(parsed.events) + start)):
            found[host] = offset
    words = []
    if len(found) > 1:
        error = max(error for _, error in found.values())
        words.append(f"Clocks are aligned by the ends of collectives, to about {error / 1000:.2f} ms.")
    if unaligned := [answer.rank for (answer, _, _), host in zip(read, hosts, strict=True) if host not in found]:
        words.append(
            f"The clock is as recorded, with unknown error, on {name_ranks(unaligned)}: too few collectives match."
        )
    return [found.get(host, (0.0, 0.0))[0] for host in hosts], " ".join(words)
