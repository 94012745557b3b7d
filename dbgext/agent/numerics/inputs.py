"""Sums of what a model is called with."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from dbgext.agent import tensors
from dbgext.agent.numerics import sums
from dbgext.agent.numerics.sheet import Sheet
from dbgext.agent.torch_types import Tensor
from dbgext.protocol.messages.stacks import StackFrame

_MOST_INPUTS = 4
_MOST_ITEMS = 16  # Of each container.
_MOST_CONVERTED = 1 << 16  # Integers are copied to be summed.
_STRIDE = 7


def note(sheet: Sheet, tick: int, arguments: dict[str, object], site: StackFrame | None) -> None:
    first = len(sheet.scalars)
    for name, data in itertools.islice(_data_in(arguments, "", 0), _MOST_INPUTS):
        if (flat := sums.flat(data)) is None or data.is_complex():
            continue
        flat = flat[: sums.budget(data) if sums.is_float(data) else _MOST_CONVERTED]
        sheet.probe("input", name, site, sums.total(flat))
        if sheet.batch is None:  # Batches of one-hot or normalised rows have equal sums.
            sheet.scalars.append(sums.total(flat[:_MOST_CONVERTED:_STRIDE]))
    if sheet.batch is None and len(sheet.scalars) > first:
        sheet.batch = tick, slice(first, len(sheet.scalars))


def _data_in(value: object, name: str, depth: int) -> Iterator[tuple[str, Tensor]]:
    """What needs a gradient is no data, but another model's or another stage's output."""
    if tensors.is_tensor(value):
        if (data := tensors.local_data(value)) is not None and not getattr(value, "requires_grad", False):
            yield name, data
    elif depth < 3 and isinstance(value, Mapping):
        for key, item in itertools.islice(value.items(), _MOST_ITEMS):
            yield from _data_in(item, f"{name}[{key!r}]" if name else str(key), depth + 1)
    elif depth < 3 and isinstance(value, (list, tuple)):
        for index, item in enumerate(value[:_MOST_ITEMS]):
            yield from _data_in(item, f"{name}[{index}]", depth + 1)


def named(args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, object]:
    return {f"args[{index}]": value for index, value in enumerate(args)} | dict(kwargs)
