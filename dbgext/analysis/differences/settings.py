"""Which settings differ between ranks."""

import pandas as pd

# Each rank has its own by design.
_PER_RANK = ("RANK", "LOCAL_RANK")
UNSET = "(unset)"


def compare(table: pd.DataFrame) -> pd.DataFrame:
    """A row for each rank and setting, those that differ first. A variable that only some have is unset on the rest."""
    everyone = table[["rank", "host"]].drop_duplicates().merge(table[["name"]].drop_duplicates(), how="cross")
    full = everyone.merge(table, how="left").fillna({"value": UNSET})
    differs = (full.groupby("name")["value"].transform("nunique") > 1) & ~full["name"].isin(_PER_RANK)
    return full.assign(differs=differs).sort_values(
        ["differs", "name", "rank"], ascending=[False, True, True], ignore_index=True
    )
