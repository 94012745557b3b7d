"""What to do about two calls that do not fit. A remedy rests on something that was seen, or says what would decide."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import get_args

from dbgext.analysis import phases
from dbgext.protocol.messages.stacks import BlockKind
from dbgext.protocol.places import Owner, Stack, is_in_torch, own_frame, owner_of, short_place
from dbgext.protocol.text import one_line
from dbgext.tables.look import Look

_NAMES_A_RANK = re.compile(r"rank|main_process|(global|process)_zero|is_(main|master|chief|leader)|process_index", re.I)
_INDEX_OR_ARGUMENT = re.compile(r"(?<=\w)(\[[^\]]*\]|\([^()]*\))")  # `if shards[rank]` tests the data.
_BY_ASPECT = {
    "size": "Pad or cut the tensor to the same number of elements on every rank.",
    "dtype": "Cast the tensor to the same dtype on every rank.",
    "root": "Pass the same global rank as src or dst on every rank.",
}
_BY_PHASE = {
    phases.DDP_CONSTRUCTOR: "Build the same model on every rank: DDP needs the same parameters and buffers, in order.",
    phases.RECOMPUTATION: "Recomputing a block repeats its collectives. Checkpoint the same blocks on every rank.",
    phases.JOIN: "Join stands in only for DDP's own collectives. Move the loop's other collectives out of it.",
}
_UNDECIDED = (
    "Nothing shows why they differ. `%dist_stacks --locals` puts the variables that differ between ranks first."
)


@dataclass(frozen=True)
class _Block:
    kind: BlockKind
    file: str
    line: int
    head: str

    def __str__(self) -> str:
        return (
            f"{'the `else` of ' * (self.kind == 'else')}`{one_line(self.head)}` ({short_place(self.file, self.line)})"
        )


@dataclass(frozen=True)
class Caller:
    """Ranks that made one call, by one way through the code."""

    look: Look
    ranks: list[int]
    stack: Stack

    @cached_property
    def phase(self) -> str | None:
        return phases.phase(self.stack)

    @property
    def is_training(self) -> bool:
        return (self.phase or "").endswith(("backward", "forward"))

    @property
    def uses_ddp(self) -> bool:
        """Its reducer issues from inside backward, with no frame of its own."""
        is_reducer = bool(self.stack) and is_in_torch(self.stack[-1].file, "torch.autograd")
        return self.phase == phases.DDP_FORWARD or (self.phase == phases.BACKWARD and is_reducer)

    @cached_property
    def blocks(self) -> list[_Block]:
        """Outermost first."""
        own = [frame for frame in self.stack if owner_of(frame.file) == Owner.USER]
        return [
            _Block(kind, frame.file, line, head)
            for frame in own
            for kind, line, head in self.look.blocks.get((frame.file, frame.line), [])
        ]

    def only_in(self, other: "Caller", *kinds: BlockKind) -> list[_Block]:
        return [block for block in self.blocks if block.kind in kinds and block not in other.blocks]

    def are(self, tense: str = "is") -> str:
        return f"{self.look.name(self.ranks)} {self.look.verb(self.ranks, tense, 'are' if tense == 'is' else 'were')}"


def has_left_the_loop(caller: Caller, other: Caller) -> bool:
    return bool(other.only_in(caller, "for", "while")) and not caller.only_in(other, "if", "else", "except", "signal")


def for_calls(odd: Caller, other: Caller, aspect: str) -> str:
    by_phase = next((_BY_PHASE[each.phase] for each in (odd, other) if each.phase in _BY_PHASE), "")
    is_one_call = own_frame(odd.stack) == own_frame(other.stack) and odd.phase == other.phase
    by_aspect = _BY_ASPECT.get(aspect, "")
    return (
        by_phase or (by_aspect if is_one_call else "") or for_paths(odd, other) or by_aspect or _undecided(odd, other)
    )


def for_paths(odd: Caller, other: Caller, tense: str = "is") -> str:
    """From the blocks that only one side is in, the most telling first. A branch inside another only follows."""
    sides = ((odd, other), (other, odd))
    lone = [(side, block) for side, rest in sides for block in side.only_in(rest, *get_args(BlockKind))]
    advised = [(*advice, side, block) for side, block in lone if (advice := _advice(block, side))]
    if not advised:
        return ""
    _, advice_given, side, block = min(advised, key=lambda each: each[0])
    return f"Only {side.are(tense)} in {block}{advice_given}"


def _advice(block: _Block, side: Caller) -> tuple[int, str] | None:
    if block.kind == "signal":
        return 0, ", a signal handler, which runs at its own moment on each rank. Have it only set a flag."
    if block.kind in ("if", "else") and _NAMES_A_RANK.search(_INDEX_OR_ARGUMENT.sub("", block.head)):
        return 1, ", a rank guard. All ranks of the group must make the same calls."
    if block.kind in ("except", "reraise"):
        return 1, ". Have all ranks agree on the error before any acts on it."
    if block.kind in ("if", "else"):
        return 1, ". If what that tests differs between ranks, decide on one rank and broadcast it."
    if block.kind in ("for", "while"):
        join = " For uneven batches, there is torch.distributed.algorithms.Join." * side.uses_ddp
        return 2, f". Check that it runs as often on every rank, and that none skips a step.{join}"
    return None


def _undecided(odd: Caller, other: Caller) -> str:
    if any(frame.file.endswith("/rank_zero.py") for frame in odd.stack):
        return f"{odd.are().capitalize()} inside a function under @rank_zero_only. All ranks must make the same calls."
    if phases.uses_fsdp(odd.stack + other.stack):
        return "FSDP communicates for each module: every rank must run the same modules, forward and backward."
    if {odd.phase, other.phase} == {phases.BACKWARD, phases.DDP_FORWARD}:
        return (
            "One side has begun a step without reducing all gradients of the last. Either it skipped backward, or some "
            "parameters got no gradient: TORCH_DISTRIBUTED_DEBUG=DETAIL would list those."
        )
    return _UNDECIDED
