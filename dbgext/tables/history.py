"""The ranks over time."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import numpy.typing as npt
import pandas as pd

from dbgext.protocol.messages.history import HistoryReply, Numerics
from dbgext.protocol.replies import Answer, Replies

Floats = npt.NDArray[np.float64]
COLUMNS = ["rank", "step", "time", "seconds", "memory", "gpu_memory", "loss"]


@dataclass(frozen=True, eq=False)
class RankHistory:
    """Times are on the client's clock, and sizes in bytes. What is not known is NaN."""

    host: str
    host_room: float
    device_size: float
    numerics: Numerics | None
    # With an item for each step that is kept.
    step: Floats
    ended: Floats
    seconds: Floats
    memory: Floats
    gpu_memory: Floats
    loss: Floats
    is_loss_bad: npt.NDArray[np.bool_]
    # With an item for each stretch of time.
    time: Floats
    resident: Floats
    least_private: Floats
    least_on_gpu: Floats
    work: Floats  # Steps so far, or else operations.

    def step_at(self, moment: float) -> int | None:
        """The step that was under way. None if the steps around then are no longer kept."""
        after = int(np.searchsorted(self.ended, moment))
        if after == 0:
            return 0 if len(self.step) and self.step[0] == 0 else None
        is_exact = after == len(self.step) or self.step[after] == self.step[after - 1] + 1
        return int(self.step[after - 1]) + 1 if is_exact else None


@dataclass(frozen=True, eq=False)
class Histories:
    of: dict[int, RankHistory] = field(default_factory=dict)
    world_size: int = 0

    @cached_property
    def numerics(self) -> dict[int, Numerics]:
        return {rank: history.numerics for rank, history in self.of.items() if history.numerics}

    @property
    def has_steps(self) -> bool:
        return any(len(history.step) for history in self.of.values())

    def table(self) -> pd.DataFrame:
        """A row for each step. A rank that has made none has rows for its memory alone."""
        parts = [_rows(rank, history) for rank, history in self.of.items()]
        table = pd.concat(parts, ignore_index=True) if parts else pd.DataFrame(columns=COLUMNS, dtype=float)
        return table.astype({"rank": int, "step": "Int64" if table["step"].isna().any() else int})


def _rows(rank: int, history: RankHistory) -> pd.DataFrame:
    columns: tuple[Floats | float, ...]
    if len(history.step):
        columns = history.step, history.ended, history.seconds, history.memory, history.gpu_memory, history.loss
    else:
        columns = math.nan, history.time, math.nan, history.resident, history.least_on_gpu, math.nan
    return pd.DataFrame(dict(zip(COLUMNS, (rank, *columns), strict=True)))


def read_histories(replies: Replies[HistoryReply]) -> Histories:
    answers = sorted(replies.answers, key=lambda answer: answer.rank)
    return Histories({answer.rank: _read(answer) for answer in answers}, replies.world_size)


def _read(answer: Answer[HistoryReply]) -> RankHistory:
    body = answer.body
    step, ended, seconds, memory, gpu_memory, loss = np.array(body["steps"], dtype=float).reshape(-1, 6).T
    time, resident, least_private, least_on_gpu, work = np.array(body["memory"], dtype=float).reshape(-1, 5).T
    return RankHistory(
        host=answer.host,
        host_room=math.nan if body["host_room"] is None else body["host_room"],
        device_size=body["device_size"] or math.nan,
        numerics=body["numerics"],
        step=step,
        ended=ended - answer.clock_offset,
        seconds=seconds,
        memory=memory,
        gpu_memory=gpu_memory,
        loss=loss,
        is_loss_bad=np.array([isinstance(row[5], str) for row in body["steps"]], dtype=bool),
        time=time - answer.clock_offset,
        resident=resident,
        least_private=least_private,
        least_on_gpu=least_on_gpu,
        work=work,
    )
