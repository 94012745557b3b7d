"""Who keeps the others waiting in a job that moves."""

from dataclasses import dataclass, field, replace
from typing import Literal
from weakref import WeakKeyDictionary

import pandas as pd

from dbgext.analysis.speed.arrivals import arrivals
from dbgext.analysis.speed.hot_lines import hot_lines
from dbgext.analysis.speed.stages import UNEVEN, SlowStage, find_slow_stage, groups_across_stages, seems_uneven
from dbgext.analysis.speed.steps import ends_in_a_barrier, occasions, steps_between
from dbgext.analysis.speed.waiting import read_waiting
from dbgext.analysis.stances import may_synchronise, synchronises
from dbgext.protocol.places import Frame
from dbgext.tables.look import Look
from dbgext.tables.rows import EntryRow, rows

_NOTICEABLE_S = 0.01
_MIN_SHARE = 0.15
_MIN_EVENTS = 3
_MIN_UNEVEN_EVENTS = 12  # Jitter beside a checkpoint can make fewer.
_MIN_SPAN_S = 1.0
_WINDOW_S = 30.0
_WINDOW_POSITIONS = 24
_DOMINANCE = 3.0
_EACH_STEP = 1.5  # Steps from one delay to the next, as are the three below.
_MOST_STEPS = 2.5
_ACCUMULATED = 8.5  # Up to eight passes may be one step of the optimizer. What is rarer may be a checkpoint,
_ACCUMULATED_IF_LONG = 4.5  # and so may a delay that is rarer than this,
_LONG_S = 1.0  # and as long as this.
_SPIKE_S = 0.04
_MIN_SPIKES = 8
_MIN_SPIKE_SHARE = 0.2

_known_delays: WeakKeyDictionary[Look, pd.DataFrame] = WeakKeyDictionary()


@dataclass
class Straggler:
    ranks: list[int]
    share: float  # Of the time, that the others lose.
    delay: float  # The usual one, in seconds.
    events: int
    span: float
    entry: EntryRow  # The last collective that it came late to, or a slow stage's last transfer.
    period: float  # From one delay to the next.
    steps: float = 1.0  # The same, in steps.
    is_occasional: bool = False
    moves: bool = False  # Then `ranks` take turns, and none is to blame.
    held_up: list[int] = field(default_factory=list)  # Late only because they wait in another group.
    part: Literal["host", "device"] = "host"  # Which of the two is slow.
    stage: SlowStage | None = None  # If it was found by its work, and not by when it comes.

    @property
    def is_at_each_step(self) -> bool:
        return self.steps <= _EACH_STEP


def recent_arrivals(look: Look) -> pd.DataFrame:
    table = arrivals(look)
    if table.empty:
        return table
    times = table.groupby("position")["time"].max().sort_values()
    start: float = min(times.iloc[-1] - _WINDOW_S, times.iloc[-_WINDOW_POSITIONS:].iloc[0])
    return table[table["position"].map(times) >= start]


def find_straggler(look: Look) -> Straggler | None:
    if straggler := _of_pipeline(look):
        return straggler
    table = _delays(look)
    if not (table["own"] >= _NOTICEABLE_S).any():
        return None
    now = (look.ranks["time"] - look.ranks["clock_offset"]).max()
    is_across = table["group"].isin(groups_across_stages(look))
    among_peers = table[~is_across]
    straggler = _fixed(among_peers, now) or _moving(among_peers, now)
    if straggler or not is_across.any():
        return straggler
    # Some stage is last at each step. Only a delay that is not there at each step is news.
    straggler = _fixed(table, now)
    return straggler if straggler and straggler.is_occasional else None


def may_show_in_more(look: Look) -> bool:
    """Whether one rank stands out in what is known, so that more steps could show it to be a straggler."""
    waiting = read_waiting(look)
    return bool(waiting and seems_uneven(waiting)) or _delays_of_laggard(look) > 0


def has_laggard(look: Look) -> bool:
    """One that has held up the others more than once, if too seldom so far to be a straggler."""
    return _delays_of_laggard(look) > 1


def _delays_of_laggard(look: Look) -> int:
    """The number of long delays of the rank that has caused most of them, if they weigh."""
    table = _delays(look)
    late = table[table["own"] >= max(table["own"].max() / _DOMINANCE, _NOTICEABLE_S)]
    lost = late.groupby("rank")["own"].sum()
    weighs = lost.max() >= _MIN_SHARE * (table["time"].max() - table["time"].min())
    is_alone = lost.max() >= _DOMINANCE * (lost.sum() - lost.max())
    return int((late["rank"] == lost.idxmax()).sum()) if weighs and is_alone else 0


def _delays(look: Look) -> pd.DataFrame:
    """A delay that the clocks' error could explain is none."""
    if look not in _known_delays:
        table = recent_arrivals(look)
        errors = look.ranks.groupby("rank")["clock_error"].max()
        is_real = table["own"] > table["rank"].map(errors) + errors.median()
        _known_delays[look] = table.assign(own=table["own"].where(is_real, 0.0))
    return _known_delays[look]


def _of_pipeline(look: Look) -> Straggler | None:
    waiting = read_waiting(look)
    if not waiting or not (stage := find_slow_stage(waiting)):
        return None
    share = min(stage.own - stage.usual, 0.99)
    delay, events = share * stage.period, round(stage.span / stage.period)
    if share < _MIN_SHARE or delay < _NOTICEABLE_S or stage.span < _MIN_SPAN_S:
        return None
    return Straggler(stage.ranks, share, delay, events, stage.span, stage.entry, stage.period, stage=stage)


def is_lag_measured(look: Look) -> bool:
    """Whether any straggler would have been found. A stage must be far slower to be, and a device must be timed."""
    times = look.entries["created"] - look.entries["rank"].map(look.ranks.groupby("rank")["time"].max())
    recent = look.entries[times >= -_WINDOW_S]
    is_blind = recent["is_transfer"] | (recent["on_device"] & ~recent["is_timed"])
    return bool(look.ranks["clock_known"].all() and recent["seq"].nunique() >= _MIN_EVENTS and not is_blind.any())


def without_waits_for_device(spent: pd.DataFrame) -> pd.DataFrame:
    lines = map(Frame._make, spent[list(Frame._fields)].itertuples(index=False))
    waits = [
        may_synchronise(inner) if inner else synchronises(line)
        for line, inner in zip(lines, spent["stood_in"], strict=True)
    ]
    return spent[~pd.Series(waits, index=spent.index, dtype=bool)]


def borne_out(straggler: Straggler, work: pd.DataFrame | None, watched: list[int]) -> Straggler | None:
    """A host that reads its loss issues late too, and costs nothing. It is slow only if it works more than its peers.

    `work` holds the `watched` ranks' and their peers' shares of time, without the waits for their devices.
    """
    if straggler.part == "device" or straggler.moves:
        return straggler
    if straggler.stage:
        return _stage_borne_out(straggler, straggler.stage, work)
    idle = (
        watched
        if work is None
        else [rank for rank in watched if _extra_work(work, straggler, rank) < straggler.share / 3]
    )
    if len(idle) < len(watched):
        return replace(straggler, ranks=[rank for rank in straggler.ranks if rank not in idle])
    return replace(straggler, part="device") if straggler.entry.is_timed else None


def _stage_borne_out(straggler: Straggler, stage: SlowStage, work: pd.DataFrame | None) -> Straggler | None:
    """Stages run different lines, so their whole work is compared."""
    hosts = {} if work is None else work["share"].where(work["file"] != "", 0.0).groupby(work["rank"]).sum().to_dict()
    shares = {rank: float(hosts[rank]) for rank in stage.work if rank in hosts}
    of_hosts = replace(stage, ranks=[rank for rank in stage.ranks if rank in shares], work=shares)
    extra = of_hosts.own - of_hosts.usual if of_hosts.ranks and of_hosts.others else 0.0
    is_host_slow = extra >= max(straggler.share / 3, _MIN_SHARE) and of_hosts.own >= UNEVEN * of_hosts.usual
    if stage.basis == "device":
        return straggler if is_host_slow else replace(straggler, part="device")
    # Hosts that run ahead seem never to work, so only the samples tell by how much.
    return replace(straggler, ranks=of_hosts.ranks, share=extra, stage=of_hosts) if is_host_slow else None


def _extra_work(work: pd.DataFrame, straggler: Straggler, rank: int) -> float:
    compared = work[((work["rank"] == rank) | ~work["rank"].isin(straggler.ranks)) & (work["file"] != "")]
    return sum(max(line.excess, 0.0) for line in hot_lines(compared, [rank])) if len(compared) else 0.0


def _fixed(table: pd.DataFrame, now: float) -> Straggler | None:
    """By each rank's long delays first, which jitter and later buckets can outnumber. Then by its others."""
    late = table[table["own"] >= _NOTICEABLE_S]
    longest = late.sort_values("own").groupby("rank").tail(_MIN_EVENTS).groupby("rank")["own"].min()
    is_long = late["own"] >= late["rank"].map(longest) / _DOMINANCE
    by_long = _late_by(late[is_long], table, now)
    if is_long.all() or (by_long and by_long.is_at_each_step):
        return by_long
    if by_long is None:
        by_rest = _late_by(late, table, now)
    else:  # Checkpoints must not hide a rank that is late at each step as well.
        pauses = late.index[is_long & late["rank"].isin(by_long.ranks)]
        by_rest = _late_by(late.drop(pauses), table.drop(pauses), now - by_long.delay)
    found = [by_rest] if by_long is None or by_long.is_occasional else []
    found += [_unevenly_late(late, longest, table, now), by_long]
    return next((each for each in found if each and not each.is_occasional), by_long or by_rest)


def _unevenly_late(late: pd.DataFrame, longest: pd.Series, table: pd.DataFrame, now: float) -> Straggler | None:
    """A little late at most steps and far later at some, as a thread is that competes for the GIL.

    The usual delays must single the rank out by themselves. Then the long ones count too, up to the third longest.
    """
    usual = late["own"].clip(upper=_DOMINANCE * late.groupby("rank")["own"].transform("median"))
    tamed = table.assign(own=usual.reindex(table.index, fill_value=0.0))
    found = _late_by(tamed.loc[late.index], tamed, now, _MIN_SHARE / _DOMINANCE)
    if found is None or found.steps > _MOST_STEPS or found.events < _MIN_UNEVEN_EVENTS:
        return None
    lost = late["own"].clip(upper=late["rank"].map(longest)).groupby(late["rank"]).sum()[found.ranks]
    ranks = [rank for rank in found.ranks if lost[rank] >= _MIN_SHARE * found.span]
    share, delay = min(lost.max() / found.span, 0.99), lost.max() / found.events
    return replace(found, ranks=ranks, share=share, delay=delay) if ranks else None


def _late_by(late: pd.DataFrame, table: pd.DataFrame, now: float, min_share: float = _MIN_SHARE) -> Straggler | None:
    if late.empty:
        return None
    # Two long delays and two of jitter are not four of a middling length.
    late = late[late["own"] >= late.groupby("rank")["own"].transform("median") / _DOMINANCE]
    by_rank = late.groupby("rank")
    period = by_rank["time"].diff().groupby(late["rank"]).median()
    stats = by_rank.agg(events=("own", "size"), delay=("own", "median"), first=("time", "min"), last=("time", "max"))
    stats["span"] = stats["last"] - stats["first"] + period
    # Start-up is slow once and on any rank: no single delay may weigh more than a few usual ones.
    capped = late["own"].clip(upper=3 * late["rank"].map(stats["delay"]))
    stats["share"] = capped.groupby(late["rank"]).sum() / stats["span"]
    is_steady = (
        (stats["events"] >= _MIN_EVENTS) & (stats["span"] >= _MIN_SPAN_S) & (now - stats["last"] <= 3 * period + 0.5)
    )
    candidates = stats[is_steady & (stats["share"] >= min_share)]
    if candidates.empty:
        return None
    candidates = candidates[candidates["share"] >= candidates["share"].max() / _DOMINANCE]
    worst = int(candidates["share"].idxmax())

    # Jitter makes every rank late in turn. A straggler is late when the others never are.
    noticeable = table[table["own"] >= _NOTICEABLE_S]
    since = noticeable[noticeable["time"] > noticeable.loc[noticeable["rank"] == worst, "time"].min()]
    lost = since.groupby("rank")["own"].sum().reindex(table["rank"].unique(), fill_value=0.0)
    others = lost.drop(candidates.index)
    if len(others) < len(candidates) or lost[candidates.index].min() < _DOMINANCE * others.quantile(0.75):
        return None
    events, delay = late[late["rank"] == worst].sort_values("time"), float(candidates["delay"].max())
    own = table[(table["rank"] == worst) & (table["on_device"] | table["thread_id"].isin(events["thread_id"]))]
    times = occasions(events)
    is_step_marked = delay < _LONG_S and ends_in_a_barrier(own, times)
    steps = 1.0 if is_step_marked else steps_between(own, times)
    return Straggler(
        ranks=sorted(map(int, candidates.index)),
        share=min(float(candidates["share"].max()), 0.99),
        delay=delay,
        events=len(events),
        span=float(candidates["span"].max()),
        entry=rows(events.tail(1), EntryRow)[0],
        period=float(period[worst]),
        steps=steps,
        is_occasional=steps > (_ACCUMULATED_IF_LONG if delay >= _LONG_S else _ACCUMULATED),
        held_up=_held_up(table, delay, candidates.index),
        part="host" if events["by_host"].mean() >= 0.5 else "device",
    )


def _held_up(table: pd.DataFrame, delay: float, stragglers: pd.Index) -> list[int]:
    counts = table.loc[table["lag"] - table["own"] >= delay / 2, "rank"].value_counts()
    return sorted(map(int, counts[counts >= _MIN_EVENTS].index.difference(stragglers)))


def _moving(table: pd.DataFrame, now: float) -> Straggler | None:
    """In jitter, the ranks arrive spread out. Here nearly all arrive together, and each time another one far later."""
    if table.empty:
        return None
    by_position = table.groupby("position")
    last = table.loc[by_position["own"].idxmax()].set_index("position").sort_values("time")
    pack = by_position["time"].quantile(0.75, interpolation="lower").reindex(last.index)
    spread = pack - by_position["time"].min().reindex(last.index)
    last["gap"] = (last["time"] - pack).clip(upper=last["own"])
    spikes = last[(last["gap"] >= _SPIKE_S) & (last["gap"] >= _DOMINANCE * spread)]
    if len(spikes) < _MIN_SPIKES:
        return None
    delay, period = float(spikes["gap"].median()), float(spikes["time"].diff().median())
    span = spikes["time"].iloc[-1] - spikes["time"].iloc[0] + period
    share = spikes["gap"].clip(upper=3 * delay).sum() / span
    since = last[last["time"] >= spikes["time"].iloc[0]]
    # Two or three ranks make no pack. There, a pause tells itself from jitter by always being about as long.
    delays = since.loc[since["own"] >= _NOTICEABLE_S, "own"]
    is_even = len(delays) >= 1.5 * _MIN_SPIKES and delays.quantile(0.15) >= 0.6 * delays.quantile(0.85)
    if (
        share < _MIN_SPIKE_SHARE
        or span < _MIN_SPAN_S
        or now - spikes["time"].iloc[-1] > 3 * period + 0.5
        or spikes["own"].sum() < 0.7 * since["own"].sum()
        or spikes["rank"].value_counts(normalize=True).max() > 0.7
        or (by_position.size()[spikes.index].median() < 4 and not is_even)
    ):
        return None
    ranks = sorted(map(int, spikes["rank"].unique()))
    (latest,) = rows(spikes.tail(1), EntryRow)
    return Straggler(ranks, min(share, 0.99), delay, len(spikes), span, latest, period, moves=True)
