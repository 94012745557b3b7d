"""Watching a rank's own gradients, as autograd makes them and before anything reduces them.

A value that is not finite flows back into the gradients of all earlier layers. So a few weights can stand for all: the
first, and the smallest of each stretch of the model. Small models are watched whole. In the later passes of a step, the
earliest two do for all, since each costs as much again.
"""

import sys
from collections.abc import Callable, Iterable

from dbgext.agent import models, patching, tensors
from dbgext.agent import torch_names as names
from dbgext.agent.numerics import sums
from dbgext.agent.torch_types import Node, Tensor

_WATCHED = 8  # Of the weights that one pass shows for the first time.
_MOST_WATCHED = 32
_ALWAYS_READ = 2
_SAMPLE_SHARE = 64  # A gradient that is too large to read is sampled, at this fraction of the budget.

reads_all = True
_seen: set[int] = set()  # Ids. A weak reference would keep torch from swapping a parameter.
_watched = 0


def watch_new_weights(outputs: Iterable[Tensor], note: Callable[[str, Tensor], None]) -> None:
    """The graph shows the weights that get gradients, whichever wrapper has put them there."""
    global _watched
    if _watched >= _MOST_WATCHED or _is_autograd_compiled():
        return
    if new := [weight for weight in _weights_behind(outputs) if id(weight) not in _seen]:
        _seen.update(map(id, new))
        known = models.weights_in(models.find())
        for number, weight in enumerate(_spread(new)):
            name = known[id(weight)].name if id(weight) in known else ""
            weight.register_hook(_hook(name or f"a weight of shape {list(weight.shape)}", number < _ALWAYS_READ, note))
            _watched += 1


def _is_autograd_compiled() -> bool:
    """A new hook would make it compile again."""
    return any(name.find() and name.get() for name in names.COMPILED_AUTOGRAD)


def _weights_behind(outputs: Iterable[Tensor]) -> list[Tensor]:
    """In the order in which the forward pass used them."""
    nodes: list[Node] = [output.grad_fn for output in outputs if output.grad_fn]
    visited, uses = set(nodes), []
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in visited:
                visited.add(earlier)
                nodes.append(earlier)
                if isinstance(weight := getattr(earlier, "variable", None), sys.modules["torch.nn"].Parameter):
                    uses.append((getattr(node, names.NODE_NUMBER, int)(), weight))
    return [weight for _, weight in sorted(uses, key=lambda use: use[0])]


def _spread(weights: list[Tensor]) -> list[Tensor]:
    if len(weights) <= _WATCHED:
        return weights
    edges = [1 + (len(weights) - 1) * index // (_WATCHED - 1) for index in range(_WATCHED)]
    stretches = (weights[start:end] for start, end in zip(edges, edges[1:], strict=False))  # noqa: RUF007
    return [weights[0], *(min(stretch, key=lambda weight: weight.numel()) for stretch in stretches)]


def _hook(name: str, is_early: bool, note: Callable[[str, Tensor], None]) -> Callable[[Tensor], None]:
    is_traced = names.IS_TRACED.get()

    def hook(gradient: Tensor) -> None:
        if not is_traced() and (is_early or reads_all):
            note(name, gradient)

    patching.hide_from_compiler(hook.__code__)
    setattr(hook, names.UNSERIALISABLE, True)  # Else torch.save warns.
    return hook


def total(gradient: Tensor) -> Tensor | None:
    data = tensors.local_data(gradient)
    if data is None or not sums.is_float(data):
        return None
    if data.numel() > sums.budget(data) // 4:
        if (flat := sums.flat(data)) is None:
            return None
        # An odd stride meets every row and every column of the usual sizes.
        data = flat[:: data.numel() * _SAMPLE_SHARE // sums.budget(data) | 1]
    return sums.total(data)
