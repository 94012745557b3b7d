"""The tensors and plain values in a module, an optimizer or a nested container, each with a name.

No `state_dict` is called: its hooks may gather the weights of all ranks.
"""

import dataclasses
import sys
import types
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, cast

from dbgext.agent import models, steps, tensors
from dbgext.agent.torch_types import Module, Optimizer, Tensor

_MOST_DEPTH = 12
_MOST_LISTED = 16  # A longer list of plain values is one value.
_PLAIN = (type(None), bool, int, float, complex, str, bytes)


class Leaf(NamedTuple):
    name: str
    value: object
    like: Tensor | None = None  # The weight that tells which ranks should hold the same.
    is_buffer: bool = False


def find(value: object, weights: dict[int, models.Weight]) -> Iterator[Leaf]:
    return _walk(Leaf("", value), weights, frozenset())


def _walk(leaf: Leaf, weights: dict[int, models.Weight], outer: frozenset[int]) -> Iterator[Leaf]:
    parts = None if len(outer) > _MOST_DEPTH or id(leaf.value) in outer else _parts(leaf.value, weights)
    if parts is None:
        yield leaf
        return
    for part in parts:
        name = f"{leaf.name}.{part.name}" if leaf.name else part.name
        like = leaf.like if part.like is None else part.like
        yield from _walk(Leaf(name, part.value, like, part.is_buffer), weights, outer | {id(leaf.value)})


def _parts(value: object, weights: dict[int, models.Weight]) -> Iterable[Leaf] | None:
    torch, kind = sys.modules.get("torch"), type(value)
    if torch and issubclass(kind, torch.nn.Module):
        return _of_module(cast(Module, value))
    if torch and issubclass(kind, torch.optim.Optimizer):
        return _of_optimizer(cast(Optimizer, value), weights)
    if isinstance(value, Mapping):
        return [Leaf(_key(key, weights), item) for key, item in list(value.items())] or None
    if isinstance(value, (types.GeneratorType, type({}.values()))):
        value = list(value) if isinstance(value, type({}.values())) or _is_of_a_module(value) else value
    if isinstance(value, (list, tuple)) and value and not (len(value) > _MOST_LISTED and is_plain(value)):
        return [
            Leaf(str(key), item) for key, item in zip(getattr(value, "_fields", range(len(value))), value, strict=False)
        ]
    if dataclasses.is_dataclass(kind) or kind in (Namespace, types.SimpleNamespace):
        return [Leaf(name, item) for name, item in getattr(value, "__dict__", {}).items()] or None
    return None


def _is_of_a_module(generator: object) -> bool:
    """As `model.parameters()` gives. Any other generator may be the job's own, which reading would use up."""
    frame = getattr(generator, "gi_frame", None)
    return frame is not None and frame.f_globals.get("__name__") == "torch.nn.modules.module"


def is_plain(value: object) -> bool:
    items = value if isinstance(value, (list, tuple, set, frozenset, dict)) else [value]
    return not (isinstance(value, dict) and value) and all(type(item) in _PLAIN for item in items)


def _key(key: object, weights: dict[int, models.Weight]) -> str:
    if tensors.is_tensor(key):
        return weights[id(key)].name if id(key) in weights else "tensor"
    return str(key)


def _of_module(module: Module) -> Iterator[Leaf]:
    first = next(module.parameters(), None)
    yield from (Leaf(name, weight) for name, weight in module.named_parameters())
    # Buffers are never sharded, so only a replicated weight tells who else has them.
    like = first if first is not None and not models.is_sharded(first) else None
    yield from (Leaf(name, buffer, like, is_buffer=True) for name, buffer in module.named_buffers())


def _of_optimizer(optimizer: Optimizer, weights: dict[int, models.Weight]) -> Iterator[Leaf]:
    for number, group in enumerate(optimizer.param_groups):
        yield Leaf(f"param_groups.{number}", {key: item for key, item in group.items() if key != "params"})
    for index, weight in enumerate(steps.parameters_of(optimizer)):
        if weight in optimizer.state:
            yield Leaf(
                f"state.{weights[id(weight)].name if id(weight) in weights else index}", optimizer.state[weight], weight
            )
