"""The sums of one step, and what they say once they have come."""

import math
import zlib
from dataclasses import dataclass, field
from typing import NamedTuple

from dbgext.agent.torch_types import Tensor
from dbgext.protocol.messages.history import Check, Flaw, Phase, Piece, Reading
from dbgext.protocol.messages.stacks import StackFrame
from dbgext.protocol.numbers import as_number

_harmless_inputs: set[str] = set()  # Not finite in a step that went well, such as attention masks.


class Probe(NamedTuple):
    phase: Phase
    tensor: str
    site: StackFrame | None
    place: int  # Of its sum, among the sheet's.


class Weighing(NamedTuple):
    piece: Piece
    tick: int
    step: int
    place: int  # Of its norm after the optimizer. Its norm and two sums at the next backward follow.


@dataclass
class Sheet:
    scalars: list[Tensor] = field(default_factory=list)
    probes: list[Probe] = field(default_factory=list)  # In the order of their making.
    weighings: list[Weighing] = field(default_factory=list)
    batch: tuple[int, slice] | None = None  # A tick, and the sums of its inputs.
    passes: int = 0
    is_scaled: bool = False
    backward: int | None = None  # Its one pass, until an optimizer has stepped.
    is_cut_short: bool = False  # By an exception.

    def probe(self, phase: Phase, tensor: str, site: StackFrame | None, scalar: Tensor) -> None:
        self.probes.append(Probe(phase, tensor, site, len(self.scalars)))
        self.scalars.append(scalar)

    def first_flaw(self, step: int, numbers: list[float]) -> Flaw | None:
        """An input counts only if a loss or a gradient follows it, or the job has not got that far."""
        bad = [probe for probe in self.probes if _is_bad(probe, numbers[probe.place])]
        if not self.is_cut_short and all(probe.phase == "input" for probe in bad):
            _harmless_inputs.update(probe.tensor for probe in bad)
        if (first := next((probe for probe in bad if probe.tensor not in _harmless_inputs), None)) is None:
            return None
        flaw: Flaw = {
            "step": step,
            "phase": first.phase,
            "tensor": first.tensor,
            "value": as_number(numbers[first.place]),
            "site": first.site,
            "is_scaled": self.is_scaled,
        }
        return flaw if self.backward is None else {**flaw, "backward": self.backward}

    def check(self, step: int, numbers: list[float]) -> Check:
        losses = [numbers[probe.place] for probe in self.probes if probe.phase == "loss"]
        return {
            "step": step,
            "loss": as_number(sum(losses)) if losses else None,
            "flaw": self.first_flaw(step, numbers),
            "is_held": False,
            "batch": self.batch and (self.batch[0], zlib.crc32(repr(numbers[self.batch[1]]).encode())),
            "plan": 0,
            "readings": [(each.piece, _reading(each, numbers)) for each in self.weighings],
            "data_groups": [],
            "learning_rates": [],
        }


def _is_bad(probe: Probe, number: float) -> bool:
    """A stage may pass on a mask, or masked scores."""
    return math.isnan(number) or (math.isinf(number) and probe.phase != "output")


def _reading(weighing: Weighing, numbers: list[float]) -> Reading:
    norm_after_step, norm, head, tail = numbers[weighing.place : weighing.place + 4]
    has_changed = as_number(norm_after_step) != as_number(norm)
    return weighing.tick, weighing.step, as_number(tail - head), as_number(norm), has_changed
