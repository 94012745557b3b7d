"""The result of `sample`."""

from functools import cached_property

import pandas as pd

from dbgext.analysis.explain.findings import sentence, verb
from dbgext.analysis.speed.flames import flame_tree
from dbgext.analysis.speed.hot_lines import MIN_EXCESS, HotLine, hot_lines, is_waiting, least_waiting
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.messages.measurements import SampleReply
from dbgext.protocol.ranksets import name_ranks, select_ranks
from dbgext.protocol.replies import Replies
from dbgext.protocol.text import one_line
from dbgext.results.base import Result
from dbgext.results.files import OF_ANY_RESULT, Format, Formats
from dbgext.results.report import Savable
from dbgext.tables.measurements import sample_table
from dbgext.views import common, flames, terminal
from dbgext.views.profile import Section
from dbgext.views.terminal import Block

_MOST_LINES = 6


class FlameGraph(Result):
    """The time of some ranks. Where other ranks have samples too, the colour is the difference from those."""

    def __init__(self, samples: pd.DataFrame, drawn: list[int]) -> None:
        super().__init__({})
        self.df = samples
        others = set(samples["rank"]) - set(drawn)
        title = name_ranks(drawn).capitalize() + (f" against {name_ranks(others)}." if others else ".")
        self._drawing = flame_tree(samples, set(drawn)), title, bool(others)

    def _blocks(self) -> list[Block]:
        return [flames.as_text(*self._drawing)]

    def _html(self) -> str:
        return flames.as_html(*self._drawing)


class Samples(Savable):
    """`.df` has a row for each distinct stack of each thread, with the user's innermost frame in columns of its own."""

    formats = Formats("sample", OF_ANY_RESULT, otherwise=Format.HTML)

    def __init__(self, replies: Replies[SampleReply], slow: list[int] | None, all_threads: bool) -> None:
        super().__init__(replies.failures)
        self.df = table = sample_table(replies)
        self._main = table[table["main"]]
        self._drawn = table if all_threads else self._main
        self._ranks = sorted(set(self._main["rank"]))
        if slow is None or not self._ranks:
            waiting = self._main["share"] * self._main["stack"].map(is_waiting).astype(bool)
            self.slow = least_waiting(waiting.groupby(self._main["rank"]).sum())
        else:
            self.slow = sorted(select_ranks(slow, self._ranks, "The sample"))
        if self.slow and self.slow == self._ranks:
            raise DbgextError("--slow names every sampled rank. Leave some out, to compare them with.")

    @cached_property
    def flamegraph(self) -> FlameGraph:
        """All ranks together."""
        return FlameGraph(self._drawn, self._ranks)

    @cached_property
    def differential(self) -> FlameGraph:
        """The slow ranks, coloured by how they differ from the rest."""
        if not self.slow:
            raise DbgextError("No rank stands out as slow. Choose the ranks to compare with --slow.")
        return FlameGraph(self._drawn, self.slow)

    @cached_property
    def _lines(self) -> list[HotLine]:
        return hot_lines(self._main, self.slow or self._ranks) if self._ranks else []

    def _headline(self) -> str:
        if not self._lines:
            return "No rank gave samples."
        line, slow = self._lines[0], self.slow
        if not slow:
            alike = "No rank stands out. " * (len(self._ranks) > 1)
            return one_line(f"{alike}The most time, {line.share:.0%}, goes to {line.name}.", 400)
        if line.excess < MIN_EXCESS:
            return f"No line takes notably more time on {name_ranks(slow)} than on the others."
        spends = f"{name_ranks(slow)} {verb(slow, 'spends', 'spend')} {line.share:.0%} of the time in {line.name}"
        return one_line(sentence(f"{spends}, and the others {line.usual:.0%}"), 400)

    def _section(self) -> Section:
        sides = (name_ranks(self.slow), "others") if self.slow else ("time",)
        largest = sorted(self._lines, key=lambda line: -max(line.share, line.usual))[:_MOST_LINES]
        lines = [line for line in self._lines if line in largest and max(line.share, line.usual) >= 0.01]
        cells = [
            (*[f"{line.share:.0%}", f"{line.usual:.0%}"][: len(sides)], line.name, one_line(line.frame.code, 80))
            for line in lines
        ]
        return Section(
            (*sides, "where", "code"), cells, [bool(self.slow) and line.excess >= MIN_EXCESS for line in lines]
        )

    def _blocks(self) -> list[Block]:
        headline = terminal.styled(self._headline(), terminal.HEADLINE)
        if not self._lines:
            return [headline]
        graph = self.differential if self.slow else self.flamegraph
        return [headline, self._section().block(), *graph._blocks(), common.wrote(self._saved_as)]

    def _html(self) -> str:
        html = common.table_html((), (), self._headline())
        if not self._lines:
            return html
        graphs = [self.differential, self.flamegraph] if self.slow else [self.flamegraph]
        html += self._section().html() + "".join(graph._html() for graph in graphs)
        return html + common.aside_html(common.wrote(self._saved_as))
