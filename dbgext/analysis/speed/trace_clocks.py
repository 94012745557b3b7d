"""How far apart the clocks of trace files are, judged by collectives, which end at once on all their ranks."""

import re

import pandas as pd

_SYMMETRIC = re.compile(r"all_?(reduce|gather|_?to_?all)|reduce_?scatter|barrier", re.IGNORECASE)
_MIN_MATCHES = 3
_SIGNIFICANT = 5


def collective_ends(events: pd.DataFrame) -> pd.Series:
    """The end of each collective that waits for all, by its step, its name and its turn among those."""
    is_kernel = events["on_device"] & (events["kind"] == "collective")
    # On the host, `nccl:` marks only the launch.
    found = events[is_kernel if is_kernel.any() else events["kind"] == "in_flight"].sort_values("start_us")
    found = found[found["name"].isin([name for name in found["name"].unique() if _SYMMETRIC.search(name)])]
    keys = pd.DataFrame({"step": found["step"].fillna(-1), "name": found["name"].astype(str)})
    alike = keys.groupby(["step", "name"])["name"]
    # Turns match only where both ranks have equally many.
    index = pd.MultiIndex.from_frame(keys.assign(turn=alike.cumcount(), of=alike.transform("size")))
    return pd.Series((found["start_us"] + found["duration_us"]).to_numpy(), index=index)


def offset_between(reference: pd.Series, other: pd.Series) -> tuple[float, float] | None:
    """The other clock's lead and the error of that, or None with too few collectives in common.

    A lead that the spread of the ends could explain counts as error, and the clock is left alone.
    """
    common = reference.index.intersection(other.index)
    if len(common) < _MIN_MATCHES:
        return None
    leads = other[common] - reference[common]
    lead = float(leads.median())
    spread = float((leads - lead).abs().median())
    return (lead, spread) if abs(lead) > _SIGNIFICANT * spread else (0.0, abs(lead) + spread)
