"""The results of `store`, `env` and `net`."""

import json
from functools import cached_property
from typing import TYPE_CHECKING

import pandas as pd

from dbgext.analysis.differences import settings
from dbgext.analysis.hangs.network import Network
from dbgext.protocol.failures import Failures
from dbgext.protocol.messages.network import EnvReply, StoreReply
from dbgext.protocol.ranksets import format_ranks, name_ranks
from dbgext.protocol.replies import Replies
from dbgext.protocol.text import one_line
from dbgext.results.base import Result, Table
from dbgext.tables.network import setup_table
from dbgext.views import network as view
from dbgext.views.figures import plotly_bundle
from dbgext.views.terminal import Block

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_MOST_ROWS = 40


class StoreContents(Table):
    """`joined` lists the ranks that have reached the store."""

    def __init__(self, contents: StoreReply, connected: set[int], world_size: int) -> None:
        table = pd.DataFrame(contents["items"], columns=["key", "value", "bytes"])
        self.joined = sorted({*contents["joined"], *connected})
        headline = f"Joined: {name_ranks(self.joined)}." if self.joined else "No rank is seen to have joined."
        if absent := set(range(max([world_size, *(rank + 1 for rank in self.joined)]))) - set(self.joined):
            headline += f" Not joined: {name_ranks(absent)}."
        if not world_size and self.joined[:1] != [0]:
            headline += " Without torchrun, rank 0 leaves its key last."
        headline += f" {contents['count']:,} keys"
        headline += (
            f"; .df has {len(table):,}, so narrow them with --filter." if len(table) < contents["count"] else "."
        )
        super().__init__(
            table, {}, headline, ("key", "value"), table[["key", "value"]].head(_MOST_ROWS).to_numpy().tolist()
        )

    def to_dict(self) -> dict[str, object]:
        return super().to_dict() | {"joined": self.joined}


def settings_result(replies: Replies[EnvReply], show_all: bool) -> Table:
    table = settings.compare(setup_table(replies))
    cells, odd = [], []
    for name, setting in table[table["differs"] | show_all].groupby("name", sort=False):
        sides = sorted(setting.groupby("value")["rank"].agg(list).items(), key=lambda side: len(side[1]))
        for value, ranks in sides[:5] + sides[5:][-1:]:
            cells.append((name, format_ranks(ranks, most=6), one_line(str(value), 120)))
            odd.append(bool(setting["differs"].iloc[0]) and len(ranks) < len(sides[-1][1]))
    differing = list(dict.fromkeys(table.loc[table["differs"], "name"]))
    same = table["name"].nunique() - len(differing)
    answered = {answer.rank for answer in replies.answers}
    if differing:
        headline = f"The ranks differ in {', '.join(differing[:8])}."
    elif not answered:
        headline = "No rank gave its set-up."
    elif replies.failures:
        headline = f"Only {name_ranks(answered)} answered{', and they are set up alike' * (len(answered) > 1)}."
    else:
        headline = "The ranks are set up alike."
    headline += "" if show_all or not answered else f" The {same} other settings are in .df, and --all shows them."
    return Table(table, replies.failures, one_line(headline, 400), ("setting", "ranks", "value"), cells, odd)


class Reachability(Result):
    """`.df` has a row for each probe, and `.connections` for each of the ranks' own stuck connections."""

    def __init__(self, network: Network, failures: Failures) -> None:
        super().__init__(failures)
        self._network, self.connections = network, network.stuck

    @cached_property
    def figure(self) -> "Figure":
        return view.as_figure(self._network, is_whole=not self.failures)

    def to_dict(self) -> dict[str, object]:
        return super().to_dict() | {"connections": json.loads(self.connections.to_json(orient="records"))}

    def _table(self) -> pd.DataFrame:
        processes = self._network.processes
        own = processes.assign(
            from_host=processes["host"],
            to_host=view.STORE,
            to="store",
            address=processes["master"],
            interface="",
            result=processes["store"],
        )
        direct = own[own["store"] != "none"][self._network.probes.columns].drop_duplicates()
        return pd.DataFrame([*direct.to_numpy(), *self._network.probes.to_numpy()], columns=direct.columns)

    def _blocks(self) -> list[Block]:
        return view.as_blocks(self._network, is_whole=not self.failures)

    def _repr_mimebundle_(self, **_: object) -> dict[str, object]:
        has_pairs = len(self._network.hosts) > 1  # One host makes no picture.
        return plotly_bundle(self.figure) if has_pairs else {}
