"""Reading the weights in turns, a few at each step.

A turn is read twice: as the optimizer leaves it, and when the next backward begins. Replicas must agree at the second
reading. A difference between the two shows that other code has changed the weight.
"""

import math
import weakref
from collections import Counter
from typing import NamedTuple, cast

from dbgext.agent import models, steps, tensors
from dbgext.agent.numerics import sums
from dbgext.agent.numerics.sheet import Sheet, Weighing
from dbgext.agent.torch_types import Optimizer, Tensor
from dbgext.protocol.messages.history import Piece, Tie
from dbgext.protocol.numerics import ticks_passed

_MOST_IN_A_TURN = 8
_MOST_OPTIMIZERS = 16
_GOLDEN = (math.sqrt(5) - 1) / 2  # Its multiples spread evenly, whatever their stride.


class _Part(NamedTuple):
    """It holds no tensor: that would keep a model alive, and a weak reference would keep torch from swapping it."""

    piece: Piece
    optimizer: "weakref.ref[Optimizer]"
    group: int
    position: int
    span: slice | None  # None for all of it.

    def data(self) -> Tensor | None:
        try:
            optimizer = self.optimizer()
            weight = (
                cast(list[Tensor], optimizer.param_groups[self.group]["params"])[self.position] if optimizer else None
            )
        except IndexError:
            return None
        data = tensors.local_data(weight) if weight is not None else None
        flat = sums.flat(data) if data is not None and tensors.has_storage(data) else None
        return flat if flat is None or self.span is None else flat[self.span]


class Weights:
    def __init__(self) -> None:
        self.plan = 0
        self.data_groups: list[str] = []
        self._optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self._sizes: list[tuple[int, list[int]]] = []  # Of their groups, when the plan was made.
        self._next_plan_at = 0
        self._turns: list[list[_Part]] = []
        self._begun: list[tuple[_Part, Tensor]] = []
        self._tick = self._step = 0
        self._is_loose = False

    def note_optimizer(self, optimizer: Optimizer) -> None:
        if len(self._optimizers) < _MOST_OPTIMIZERS:
            self._optimizers[id(optimizer)] = optimizer

    def learning_rates(self) -> list[float]:
        rates = (group.get("lr") for optimizer in self._optimizers.values() for group in optimizer.param_groups[:4])
        return [rate for rate in rates if isinstance(rate, float) and math.isfinite(rate)]

    def all_data(self) -> list[Tensor]:
        return [data for turn in self._turns for part in turn if (data := part.data()) is not None]

    def begin_turn(self, step: int, tick: int, was_reduced: bool) -> None:
        """The tick chooses the turn, so that replicas read the same weights."""
        self._renew_plan(step)
        self._tick, self._step = tick, step
        self._is_loose |= not was_reduced
        turn = self._turns[int(ticks_passed(tick) * _GOLDEN % 1 * len(self._turns))] if self._turns else []
        present = [(part, data) for part in turn if (data := part.data()) is not None]
        self._begun = list(zip([part for part, _ in present], sums.norms([data for _, data in present]), strict=True))

    def finish_turn(self, sheet: Sheet) -> None:
        begun, self._begun = self._begun, []
        present = [(part, norm, data) for part, norm in begun if (data := part.data()) is not None]
        for (part, norm_after_step, data), norm in zip(present, sums.norms([each[2] for each in present]), strict=True):
            piece: Piece = {**part.piece, "tie": "loose"} if self._is_loose else part.piece
            sheet.weighings.append(Weighing(piece, self._tick, self._step, len(sheet.scalars)))
            sheet.scalars += [norm_after_step, norm, *sums.in_two_parts(data)]

    def _renew_plan(self, step: int) -> None:
        """Ever more seldom: it searches the heap, and a job may make a new optimizer for each step."""
        optimizers = list(self._optimizers.values())
        sizes = [(id(each), [len(cast(list[Tensor], g["params"])) for g in each.param_groups]) for each in optimizers]
        if sizes == self._sizes or step < self._next_plan_at:
            return
        self.plan += 1
        self._sizes, self._next_plan_at = sizes, step + 4 ** (self.plan - 1)
        trained = {id(weight) for optimizer in optimizers for weight in steps.parameters_of(optimizer)}
        roots = [root for root in models.find() if any(id(weight) in trained for weight in root.parameters())]
        self.data_groups = models.data_groups(roots)
        self._turns = _in_turns(_parts(optimizers, models.weights_in(roots)))


def _parts(optimizers: list[Optimizer], known: dict[int, models.Weight]) -> list[tuple[_Part, float]]:
    """Each with its share of a turn."""
    parts = []
    uses: Counter[str] = Counter()
    for optimizer in optimizers:
        for group_number, group in enumerate(optimizer.param_groups):
            for index, tensor in enumerate(cast(list[Tensor], group["params"])):
                data = tensors.local_data(tensor)
                weight = known.get(id(tensor)) or models.Weight(f"parameter {index}", tensor, None, None)
                if data is None or not sums.is_float(data) or not tensor.requires_grad:
                    continue
                if weight.wrapper and models.has_uneven_inputs(weight.wrapper):
                    continue
                uses[weight.name] += 1
                name = f"{weight.name} ({uses[weight.name]})" if uses[weight.name] > 1 else weight.name
                most = sums.budget(data)
                for start in range(0, data.numel(), most):
                    piece: Piece = {
                        "name": name,
                        "part": start // most,
                        "replicas": weight.replicas or "",
                        "tie": _tie(weight),
                    }
                    span = slice(start, start + most) if data.numel() > most else None
                    part = _Part(piece, weakref.ref(optimizer), group_number, index, span)
                    parts.append((part, max(min(data.numel() - start, most) / most, 1 / _MOST_IN_A_TURN)))
    return parts


def _tie(weight: models.Weight) -> Tie:
    """Under tensor parallelism, each replica computes its own gradient, and kernels differ in their last bits."""
    if weight.wrapper:
        return "exact" if models.keeps_replicas_equal(weight.wrapper) else "loose"
    placements = getattr(weight.tensor, "placements", ())
    return "close" if placements and placements[-1].is_replicate() else "exact"


def _in_turns(parts: list[tuple[_Part, float]]) -> list[list[_Part]]:
    turns: list[list[_Part]] = []
    room = 0.0
    for part, share in parts:
        if share > room:
            turns.append([])
            room = 1.0
        turns[-1].append(part)
        room -= share
    return turns
