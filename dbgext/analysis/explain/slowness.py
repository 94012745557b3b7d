"""A straggler in words: who, by how much, and where the time goes."""

import pandas as pd

from dbgext.analysis.explain.extra_time import garbage_collection, locate_extra_time
from dbgext.analysis.explain.findings import MOST_EXAMPLES, Finding, verb
from dbgext.analysis.phases import quote
from dbgext.analysis.speed.causes import TimeSpent
from dbgext.analysis.speed.hot_lines import MIN_EXCESS, hot_lines
from dbgext.analysis.speed.stages import SlowStage
from dbgext.analysis.speed.stragglers import Straggler
from dbgext.protocol.places import own_frame
from dbgext.protocol.ranksets import name_ranks
from dbgext.protocol.text import duration
from dbgext.tables.look import Look

_MOST_TIMES = 20  # Beyond it, the others hardly work, and a ratio is noise.


def explain_straggler(look: Look, straggler: Straggler, spent: TimeSpent | None) -> Finding:
    lines = spent.lines if spent else None
    finding = _moving(straggler, lines) if straggler.moves else _fixed(look, straggler, spent)
    finding.evidence.append(_work_of_stages(straggler.stage) if straggler.stage else _lateness(look, straggler))
    return finding


def now_and_then(straggler: Straggler) -> str:
    """For the headline of a healthy job, which must not hide what its note says."""
    return (
        f"Now and then the others wait {duration(straggler.delay)} for {name_ranks(straggler.ranks)}, "
        "but not at each step."
    )


def _lateness(look: Look, straggler: Straggler) -> str:
    entry = straggler.entry
    site = own_frame(entry.stack)
    return (
        f"late {straggler.events} times in {duration(straggler.span)}, last to {entry.op} #{entry.seq} "
        f"in group {look.group_label(entry.group)}" + (f" at {quote(site)}" if site else "")
    )


def _work_of_stages(stage: SlowStage) -> str:
    shown = sorted(stage.ranks[:MOST_EXAMPLES] + stage.others[:MOST_EXAMPLES])
    shares = ", ".join(f"rank {rank} {stage.work[rank]:.0%}" for rank in shown)
    if stage.basis == "issue":
        return f"the hosts' time that is not spent waiting for a device: {shares}"
    return f"the time that is not spent waiting for other ranks, over {duration(stage.span)}: {shares}"


def _how_slow(straggler: Straggler) -> str:
    ranks = straggler.ranks
    if stage := straggler.stage:
        times = "many" if stage.own > _MOST_TIMES * stage.usual else f"{stage.own / stage.usual:.1f}"
        return f"{verb(ranks, 'works', 'work')} {times} times as long as any other stage of the pipeline"
    when = "at each step" if straggler.is_at_each_step else f"about every {duration(straggler.period)}"
    when = f"now and then ({when})" if straggler.is_occasional else when
    return f"{verb(ranks, 'comes', 'come')} {duration(straggler.delay)} late {when}"


def _fixed(look: Look, straggler: Straggler, spent: TimeSpent | None) -> Finding:
    ranks = straggler.ranks
    hosts = sorted({look.rank[rank].host for rank in ranks})
    neighbours = [rank for rank, host in look.hosts.items() if host in hosts and rank not in ranks]
    has_other_hosts = any(host not in ("", *hosts) for host in look.hosts.values())
    is_host = has_other_hosts and not neighbours and len(ranks) >= 2 * len(hosts)
    named_hosts = f"{verb(hosts, 'host', 'hosts')} {', '.join(hosts[:4])}{', …' * (len(hosts) > 4)}"
    who = f"all ranks of {named_hosts} ({name_ranks(ranks)})" if is_host else name_ranks(ranks)
    finding = Finding(
        f"{who} {_how_slow(straggler)}, and the others lose {straggler.share:.0%} of their time",
        cause="straggler",
        culprits=ranks,
        remedy="What takes the time was not seen. Samples of all ranks over a few delays would show it.",
        next_step=f"%dist_sample --duration {min(max(round(3 * straggler.period), 3), 60)}",
    )
    if straggler.part == "device":
        finding.summary += f". {verb(ranks, 'Its device is', 'Their devices are')} slow, not the host"
        finding.evidence.append(
            "the device keeps the others waiting, though its host has issued the work in time or waits for it"
        )
        finding.remedy = (
            "Whether that GPU has more work or does the same more slowly is not known. A profile would decide."
        )
        finding.next_step = "%dist_profile"
    elif spent is not None:
        locate_extra_time(finding, straggler, spent)
    if straggler.part == "host" and straggler.entry.on_device:
        finding.evidence.append("the host is slow, and keeps its device waiting for work")
    if is_host:
        finding.remedy += " Running these ranks on another host would tell the host from their work."
    elif has_other_hosts and neighbours:
        finding.evidence.append(
            f"not the host: {name_ranks(neighbours)} on {named_hosts} {verb(neighbours, 'is', 'are')} not slow"
        )
    elif has_other_hosts:
        finding.evidence.append(f"no other rank runs on {named_hosts}, so the host may be the cause")
    if held := straggler.held_up:
        finding.evidence.append(
            f"{name_ranks(held)} {verb(held, 'is', 'are')} late too, but only after waiting in another group"
        )
    return finding


def _moving(straggler: Straggler, spent: pd.DataFrame | None) -> Finding:
    finding = Finding(
        f"the straggler moves: a different rank comes {duration(straggler.delay)} late each time, "
        f"and the others lose {straggler.share:.0%} of their time",
        evidence=[f"{name_ranks(straggler.ranks)} take turns, so no rank is at fault"],
        remedy="The cause was not seen. Samples over many steps would show what a rank does while it is late.",
        next_step="%dist_heatmap --by lag",
    )
    if spent is None or spent.empty:
        return finding
    # While one rank is late, all others wait: what it does then is a line that few ranks have any time on.
    lines = [hot_lines(spent, [rank])[0] for rank in spent.loc[spent["file"] != "", "rank"].unique()]
    collecting = spent.loc[spent["file"] == "", "share"].sum()
    if collecting >= straggler.share / 3:
        finding.summary += ". The time goes to garbage collection"
        finding.evidence += garbage_collection(spent)
        finding.remedy = "Call gc.disable(), and then gc.collect() at the same step on all ranks."
    elif lines and (line := max(lines, key=lambda line: line.excess)).excess >= 2 * MIN_EXCESS:
        finding.evidence.append(f"the line that differs most between ranks is {quote(line.frame)}")
    return finding
