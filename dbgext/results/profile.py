"""The result of `profile`."""

import os
import zlib
from functools import cached_property
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import pandas as pd

from dbgext.analysis.speed import breakdown, operators
from dbgext.analysis.speed.breakdown import RankTrace
from dbgext.analysis.speed.hot_lines import least_waiting
from dbgext.analysis.speed.recording import Recording
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.ranksets import Ranks, name_ranks, parse_ranks, select_ranks
from dbgext.results import report
from dbgext.results.base import Table, plain
from dbgext.results.files import OF_ANY_RESULT, Format, Formats
from dbgext.views import common, terminal, timeline
from dbgext.views import profile as view
from dbgext.views.merged_trace import merge
from dbgext.views.surroundings import in_kernel, on_screen
from dbgext.views.terminal import Block

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

    from dbgext.views.perfetto_button import PerfettoButton

PERFETTO_VARIABLE = "DBGEXT_PERFETTO_URL"
_PUBLIC_PERFETTO = "https://ui.perfetto.dev"
_EVENT_COLUMNS = ["name", "category", "kind", "on_device", "process", "thread", "start_us", "duration_us", "step"]
_TRACE_FORMATS = {".json": Format.TRACE, ".json.gz": Format.GZIPPED_TRACE, ".gz": Format.GZIPPED_TRACE}
_MOST_ROWS = 16
_MOST_COLUMNS = 8


def perfetto_address(given: str | None) -> str:
    address = given or os.environ.get(PERFETTO_VARIABLE) or _PUBLIC_PERFETTO
    try:
        if (parts := urlsplit(address)).scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return address
    except ValueError:
        pass
    origin = "--perfetto-url" if given else PERFETTO_VARIABLE
    raise DbgextError(
        f"{origin} is {address!r}, which is no web address. Give one like http://perfetto.internal:10000."
    )


class Profile(report.Savable):
    """`.df` has a row for each event, with times in microseconds on one clock for all ranks."""

    formats = Formats("profile", OF_ANY_RESULT | _TRACE_FORMATS, otherwise=Format.TRACE)

    def __init__(self, recording: Recording, name: str, perfetto: str) -> None:
        super().__init__(recording.failures, recording.notes)
        self.alignment = recording.alignment
        self._recording, self._traces, self._name, self._perfetto = recording, recording.traces, name, perfetto

    @cached_property
    def breakdown(self) -> pd.DataFrame:
        """For each rank, the shares of its device's time, or of its training thread's where it has no device."""
        return breakdown.breakdown(self._traces)

    @cached_property
    def operators(self) -> pd.DataFrame:
        """Milliseconds of own time, with a row for each operator and a column for each rank, outliers first."""
        return operators.by_rank(self._traces)

    @cached_property
    def slow(self) -> list[int]:
        """The ranks that wait far less than the others, who therefore wait for them."""
        return least_waiting(self.breakdown.set_index("rank")["collective_pct"] / 100)

    @cached_property
    def timeline(self) -> "Figure":
        """A plotly figure of what each rank does over time."""
        return timeline.as_figure(self._traces)

    @property
    def figure(self) -> "Figure":
        return self.timeline

    def compare(self, other: "Profile | Ranks", to: Ranks | None = None) -> Table:
        """What changed from this run to another, `compare(later)`, or from some ranks to others, `compare(0, 3)`.

        `compare(3)` sets rank 3 against all the rest.
        """
        if isinstance(other, Profile):
            if to is not None:
                raise DbgextError("Compare either two profiles, as in compare(later), or ranks, as in compare(0, 3).")
            before, after = self._traces, other._traces
            names = "this profile", "the other"
        else:
            after = self._select(other if to is None else to)
            before = [trace for trace in self._traces if trace not in after] if to is None else self._select(other)
            names = name_ranks(t.rank for t in before), name_ranks(t.rank for t in after)
        if not before or not after:
            raise DbgextError("One side of the comparison has no trace. Profile more ranks, or see `.failures`.")
        table = operators.compare(before, after)
        title, section = view.comparison(table, *names)
        failures = (other._failures if isinstance(other, Profile) else {}) | self._failures
        return Table(table, failures, title, *section)

    def _select(self, ranks: Ranks) -> list[RankTrace]:
        if not self._traces:
            return []
        wanted = select_ranks(parse_ranks(ranks), [trace.rank for trace in self._traces], "The profile")
        return [trace for trace in self._traces if trace.rank in wanted]

    def _content(self, kind: Format) -> bytes:
        if kind == Format.TRACE:
            return b"".join(merge(self._recording))
        if kind == Format.GZIPPED_TRACE:
            return self._gzipped()
        return report.page(kind, self._name, {"Profile": self}) if kind in report.PAGES else report.data(kind, self)

    def perfetto(self, url: str | None = None) -> "PerfettoButton":
        """The button that opens the merged trace in Perfetto."""
        from dbgext.views.perfetto_button import PerfettoButton

        return PerfettoButton(self._gzipped, perfetto_address(url or self._perfetto), self._name)

    def _gzipped(self) -> bytes:
        packer = zlib.compressobj(3, wbits=31)
        return b"".join([*map(packer.compress, merge(self._recording)), packer.flush()])

    def to_dict(self) -> dict[str, object]:
        summary: dict[str, object] = {"slow": self.slow, "breakdown": plain(self.breakdown.to_dict("records"))}
        return summary | {"alignment": self.alignment} | super().to_dict()

    def _table(self) -> pd.DataFrame:
        if not self._traces:
            return pd.DataFrame(columns=["rank", *_EVENT_COLUMNS])
        table = pd.concat([trace.events.assign(rank=trace.rank) for trace in self._traces], ignore_index=True)
        # Categories save memory for each rank, but would surprise in a groupby with rows that never occur.
        table = table.astype(dict.fromkeys(["name", "category", "kind", "process", "thread"], object))
        return table[["rank", *table.columns.drop("rank")]]

    def _shown(self, most: int) -> list[int]:
        """Some slow ranks and some others, where there are too many for a screen."""
        outliers = self.operators["outlier"].head(view.MOST_OPERATORS).dropna().tolist()
        first = list(dict.fromkeys([*self.slow, *outliers]))[: most // 2]
        return sorted(
            list(dict.fromkeys([*first, *sorted((t.rank for t in self._traces), key=self.slow.__contains__)]))[:most]
        )

    @cached_property
    def _shown_traces(self) -> list[RankTrace]:
        ranks = self._shown(_MOST_ROWS)
        return [trace for trace in self._traces if trace.rank in ranks]

    def _operator_section(self) -> view.Section:
        return view.operator_section(self.operators, self._shown(_MOST_COLUMNS))

    def _footer(self) -> str:
        count, more = len(self._traces), ""
        if count > _MOST_COLUMNS:
            more = f"Not all of the {count} ranks are shown.{on_screen(' All are in .breakdown and .operators.')}"
        return " ".join(filter(None, [more, self.alignment, common.wrote(self._saved_as)]))

    def _blocks(self) -> list[Block]:
        headline = terminal.styled(view.headline(self.breakdown, self.slow, self.operators), terminal.HEADLINE)
        if not self._traces:
            return [headline]
        return [
            headline,
            view.breakdown_section(self._shown_traces, self.slow).block(),
            view.overlap_note(self._shown_traces),
            timeline.as_text(self._shown_traces),
            self._operator_section().block(),
            self._footer(),
        ]

    def _html(self) -> str:
        headline = common.table_html((), (), view.headline(self.breakdown, self.slow, self.operators))
        if not self._traces:
            return headline
        parts = [
            headline,
            view.breakdown_section(self._shown_traces, self.slow).html(),
            common.aside_html(view.overlap_note(self._shown_traces)),
            timeline.as_html(self._shown_traces),
            self._operator_section().html(),
            common.aside_html(self._footer()),
        ]
        return "".join(parts)

    def _ipython_display_(self) -> None:
        """The evidence is static, and stays in a saved notebook. Only the button under it is a widget."""
        from IPython.display import display

        display({"text/plain": repr(self), "text/html": self._repr_html_()}, raw=True)
        if self._traces and in_kernel():
            display(self.perfetto())
