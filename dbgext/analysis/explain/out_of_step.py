"""Ranks that have made different numbers of calls or transfers, and the frames at which alike stacks part."""

from dbgext.analysis import frameworks
from dbgext.analysis.differences.alignment import call_site
from dbgext.analysis.differences.call_sites import Drift, parting
from dbgext.analysis.explain.activity import describe_operation, stand_at
from dbgext.analysis.explain.findings import MOST_EXAMPLES, Finding, sentence
from dbgext.analysis.hangs.disagreements import Disagreement
from dbgext.analysis.hangs.pipelines import Shortfall
from dbgext.analysis.phases import locate, quote
from dbgext.protocol.places import Frame, Stack, own_frame
from dbgext.tables.look import Look

_NOUNS = {"send": ("send", "receive", "to", "from"), "recv": ("receive", "send", "from", "to")}


def how_it_began(look: Look, drift: Drift, ours: list[int], theirs: list[int]) -> str:
    """Of a drift that shows which side has made more calls."""
    (our_site, their_site), who, others = drift.sites, look.name(ours), look.name(theirs)
    calls = "one call" if abs(drift.extra) == 1 else f"{abs(drift.extra)} calls"
    at = f"#{drift.ours.seq} of group {look.group_label(drift.ours.group)}"
    has = look.verb(ours, "has", "have")
    if drift.extra > 0:
        return f"{who} {has} made {calls} more than {others}, from {at}: the {drift.ours.op} at {locate(our_site)}"
    return f"{who} {has} made {calls} fewer than {others}, from {at}: the {drift.theirs.op} at {locate(their_site)}"


def first_difference(look: Look, drift: Drift, ours: list[int], theirs: list[int]) -> list[str]:
    sites = zip((ours, theirs), drift.sites, strict=True)
    called = [f"at #{drift.ours.seq}, {look.name(ranks)} called from {quote(site)}" for ranks, site in sites]
    return (
        called if drift.sites[0] != drift.sites[1] else parted(look, ours, drift.ours.stack, theirs, drift.theirs.stack)
    )


def lines_of_drift(drift: Drift, is_ours: bool) -> list[Frame | None]:
    """The call that only one side has made, whichever that is, and then a side's own."""
    lone = [drift.sites[drift.extra < 0]] if drift.extra else []
    return [*lone, drift.sites[not is_ours]]


def parted(look: Look, ours: list[int], our_stack: Stack, theirs: list[int], their_stack: Stack) -> list[str]:
    """Where the user's innermost lines are alike, and so say nothing."""
    frames = parting(our_stack, their_stack)
    if not frames or own_frame(our_stack) != own_frame(their_stack):
        return []
    return [
        f"their stacks part in {frame.function}: {look.name(ranks)} {look.verb(ranks, 'is', 'are')} at "
        f"{frameworks.inside(frame)}" + (f": {frame.code}" if frame.code else "")
        for ranks, frame in zip((ours, theirs), frames, strict=True)
    ]


def explain_sites(look: Look, disagreement: Disagreement) -> Finding:
    operation, drift = disagreement.operations[0], disagreement.drift
    assert drift
    waiters, others = operation.waiters, sorted(operation.missing)
    return Finding(
        f"{how_it_began(look, drift, waiters, others)}. So nobody joins {describe_operation(look, operation)} "
        f"({locate(call_site(look, operation.entry))}), which the others have passed",
        evidence=[
            *first_difference(look, drift, waiters, others),
            stand_at(look, others[:1]),
        ],
        position=(drift.ours.group, drift.ours.seq),
    )


def explain_counts(look: Look, disagreement: Disagreement) -> Finding:
    culprits = disagreement.culprits
    first, *rest = sorted(disagreement.shortfalls, key=lambda each: each.entry.peer not in culprits)[:MOST_EXAMPLES]
    ahead, short = first.ends
    frames = {rank: own_frame(look.stack_of(rank)) for each in (first, *rest) for rank in each.ends[::-1]}
    instead = f"{describe_operation(look, first.instead)} ({locate(frames[short])})"
    finding = Finding(f"{tally(first)}. Rank {short} is short, and has gone on to {instead}")
    finding.remedy = "Every stage must run the same steps and microbatches. Compare their counts with `%dist_eval`."
    if short not in culprits:
        finding.summary = f"rank {ahead} has begun more transfers than the other stages ({locate(frames[ahead])})"
        finding.summary += f", and left out {instead}. {sentence(tally(first)).removesuffix('.')}"
        finding.remedy = f"Find why rank {ahead} did not come to that collective: it skipped it, or has a step more."
    finding.evidence = [*map(tally, rest), *(stand_at(look, [rank]) for rank in frames)]
    return finding


def tally(shortfall: Shortfall) -> str:
    entry = shortfall.entry
    own, other, towards, back = _NOUNS[entry.op]
    return (
        f"rank {entry.rank} has posted {shortfall.posted:,} {own}s {towards} rank {entry.named_peer}, "
        f"which has posted {shortfall.matched:,} {other}{'s' * (shortfall.matched > 1)} {back} it"
    )
