"""A straggler in words: who, by how much, and where the time goes."""

import pandas as pd

from dbgext.analysis.explain.findings import Finding, place, verb
from dbgext.analysis.phases import quote
from dbgext.analysis.speed.hot_lines import MIN_EXCESS, hot_lines
from dbgext.analysis.speed.stragglers import Straggler
from dbgext.protocol.places import own_frame
from dbgext.protocol.ranksets import name_ranks
from dbgext.protocol.text import duration
from dbgext.tables.look import Look

_MOST_LINES = 3


def explain_straggler(look: Look, straggler: Straggler, spent: pd.DataFrame | None) -> Finding:
    """`spent` holds shares of time on the user's lines, of some stragglers and some of their peers."""
    entry = straggler.entry
    site = own_frame(entry.stack)
    finding = _moving(straggler, spent) if straggler.moves else _fixed(look, straggler, spent)
    finding.evidence.append(
        f"late {straggler.events} times in {duration(straggler.span)}, last to {entry.op} #{entry.seq} "
        f"in group {look.group_label(entry.group)}" + (f" at {quote(site)}" if site else "")
    )
    return finding


def _fixed(look: Look, straggler: Straggler, spent: pd.DataFrame | None) -> Finding:
    ranks = straggler.ranks
    hosts = sorted({look.rank[rank].host for rank in ranks})
    neighbours = [rank for rank, row in look.rank.items() if row.host in hosts and rank not in ranks]
    has_other_hosts = any(row.host not in ("", *hosts) for row in look.rank.values())
    is_host = has_other_hosts and not neighbours and len(ranks) >= 2 * len(hosts)
    named_hosts = f"{verb(hosts, 'host', 'hosts')} {', '.join(hosts[:4])}{', …' * (len(hosts) > 4)}"
    who = f"all ranks of {named_hosts} ({name_ranks(ranks)})" if is_host else name_ranks(ranks)
    when = "now and then" if straggler.is_occasional else "at each step"
    finding = Finding(
        f"{who} {verb(ranks, 'comes', 'come')} {duration(straggler.delay)} late {when}, "
        f"and the others lose {straggler.share:.0%} of their time",
        cause="straggler",
        culprits=ranks,
        remedy="Find what takes longer there than on the other ranks: its data, its share of the work, or its host.",
        next_step=f"%dist_sample --duration {min(max(round(3 * straggler.period), 3), 60)}",
    )
    if straggler.part == "device":
        finding.summary += f". {verb(ranks, 'Its device is', 'Their devices are')} slow, not the host"
        finding.evidence.append(
            "the device starts the collective late, though its host has issued it in time or waits for it"
        )
        finding.remedy = (
            "Compare that GPU's share of the work with its peers', then its clocks, temperature and errors."
        )
        finding.next_step = "%dist_profile"
    elif spent is not None:
        _locate(finding, spent)
    if straggler.part == "host" and straggler.entry.on_device:
        finding.evidence.append("the host is slow, and keeps its device waiting for work")
    if is_host:
        finding.remedy = "Suspect the host before the code: other load on it, its cooling, its disks and its network."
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


def _locate(finding: Finding, spent: pd.DataFrame) -> None:
    ranks = finding.culprits
    is_peer = ~spent["rank"].isin(ranks)
    seen = sorted(set(spent.loc[~is_peer & (spent["file"] != ""), "rank"]))
    if not seen or not is_peer.any():
        return
    lines = hot_lines(spent, seen)
    extra = [line for line in lines[:_MOST_LINES] if line.excess >= max(MIN_EXCESS, lines[0].excess / 3)]
    # Work and waiting can share a line, as they do in backward. Then no line stands out.
    shown = extra or [max(lines, key=lambda line: line.share)]
    finding.summary += f". {'The extra' if extra else 'Most of the'} time goes to {shown[0].name}"
    finding.evidence += [
        f"{line.share:.0%} of the time on {name_ranks(seen)}, and {line.usual:.0%} on others, at {quote(line.frame)}"
        for line in shown
    ]
    finding.evidence += _garbage_collection(spent[~is_peer])
    for rank in ranks:
        own = hot_lines(spent[is_peer | (spent["rank"] == rank)], [rank])[0] if rank in seen else None
        finding.where.append(place(rank, (own if own and own.excess >= MIN_EXCESS else shown[0]).frame))
    finding.next_step = "%dist_profile"


def _moving(straggler: Straggler, spent: pd.DataFrame | None) -> Finding:
    finding = Finding(
        f"the straggler moves: a different rank comes {duration(straggler.delay)} late each time, "
        f"and the others lose {straggler.share:.0%} of their time",
        evidence=[f"{name_ranks(straggler.ranks)} take turns, so no rank is at fault"],
        remedy="Look for work that each rank does at its own time: garbage collection, logging, or uneven batches.",
        next_step="%dist_heatmap --by lag",
    )
    if spent is None or spent.empty:
        return finding
    # While one rank is late, all others wait: what it does then is a line that few ranks have any time on.
    lines = [hot_lines(spent, [rank])[0] for rank in spent.loc[spent["file"] != "", "rank"].unique()]
    collecting = spent.loc[spent["file"] == "", "share"].sum()
    if collecting >= straggler.share / 3:
        finding.summary += ". The time goes to garbage collection"
        finding.evidence += _garbage_collection(spent)
        finding.remedy = "Call gc.disable(), and then gc.collect() at the same step on all ranks."
    elif lines and (line := max(lines, key=lambda line: line.excess)).excess >= 2 * MIN_EXCESS:
        finding.evidence.append(f"the line that differs most between ranks is {quote(line.frame)}")
    return finding


def _garbage_collection(spent: pd.DataFrame) -> list[str]:
    collecting = spent[(spent["file"] == "") & (spent["share"] >= MIN_EXCESS)]
    if collecting.empty:
        return []
    ranks = name_ranks(collecting["rank"])
    return [f"garbage collection took {collecting['share'].mean():.0%} of the time on {ranks} just now"]
