"""The result of `stacks`."""

from functools import cached_property

import pandas as pd

from dbgext.analysis.differences import stack_tree
from dbgext.protocol.messages.looks import LookReply
from dbgext.protocol.messages.stacks import NATIVE_THREADS
from dbgext.protocol.replies import Replies
from dbgext.results.base import Result
from dbgext.tables import ranks, stacks
from dbgext.tables.likeness import alike_pairs, alike_ranks, with_copies
from dbgext.views import stacks as view
from dbgext.views.terminal import Block


class Stacks(Result):
    def __init__(self, replies: Replies[LookReply], all_threads: bool, native: bool) -> None:
        super().__init__(ranks.lacking(replies, "stacks"), stacks.notes(replies))
        threads = stacks.thread_table(replies)
        # On a device, backward runs on a thread that Python did not start.
        is_training = (
            threads["main"] | threads["holds_gil"] | threads["thread"].astype(str).str.startswith(NATIVE_THREADS)
        )
        self._threads = threads if all_threads else threads[is_training]
        self._native, self._likeness = native, replies.likeness

    @cached_property
    def _merged(self) -> tuple[list[stack_tree.Place], list[stack_tree.Tree]]:
        alike = alike_ranks(self._likeness)
        sharers = [
            [rank, *alike[rank].tolist()] if rank in alike else [rank] for rank in self._threads["rank"].tolist()
        ]
        threads = self._threads.assign(ranks=pd.Series(sharers, index=self._threads.index, dtype=object))
        return stack_tree.places(threads), stack_tree.trees(threads)

    def _table(self) -> pd.DataFrame:
        return stacks.frame_table(with_copies(self._threads, alike_pairs(self._likeness), self._likeness))

    def _blocks(self) -> list[Block]:
        return view.as_blocks(*self._merged, unfold=self._native)

    def _html(self) -> str:
        return view.as_html(*self._merged)
