"""Times steps with dbgext's hooks on and off by turns, in one process, and prints the medians as JSON.

The argument is `hooks` for those of `history`, or the model on which to time `--numerics`, and its passes in a step.
"""

import json
import statistics
import sys
import time
from importlib import import_module

import torch
import torch.distributed as dist
from torch import nn

from dbgext.agent import backward, steps
from dbgext.agent.numerics import guard

STEP_S, PAIRS = 0.1, 150
MODELS = {
    "wide": lambda: nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8))),
    "deep": lambda: nn.Sequential(*(nn.TransformerEncoderLayer(64, 4, 256, dropout=0.0) for _ in range(12))),
}


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def time_hooks():
    """Against torch's own calls with no hook. After the pause the caches are cold, as they are in a real step."""
    weight = nn.Parameter(torch.ones(1, device="cuda" if torch.cuda.is_available() else "cpu"))
    optimizer, module = torch.optim.SGD([weight], lr=0.1), import_module("torch.optim.optimizer")
    hooks = [(kept, kept.copy()) for kept in (module._global_optimizer_pre_hooks, module._global_optimizer_post_hooks)]
    begin = torch.autograd._tensor_or_tensors_to_tuple
    assert all(ours for _, ours in hooks)
    assert backward.listeners
    times = {True: [], False: []}
    for number in range(2000):
        is_on = bool(number % 2)
        for kept, ours in hooks:
            kept.update(ours) if is_on else kept.clear()
        call = begin if is_on else begin.__wrapped__

        def backward_(call=call):
            call(None, 1)

        backward_.__code__ = backward_.__code__.replace(co_name="backward")
        time.sleep(0.002)
        times[is_on].append(seconds(lambda begin=backward_: (begin(), optimizer.step())))
    assert steps.count == len(times[True])
    extra = statistics.median(times[True]) - statistics.median(times[False])
    allocator = statistics.median(seconds(lambda: steps._read_allocator(optimizer, 0.0)) for _ in range(200))
    return {"hooks": extra, "allocator": allocator, "bare": statistics.median(times[False])}


def time_numerics(kind, passes):
    model = nn.parallel.DistributedDataParallel(MODELS[kind]())
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    shape = (1024,) if kind == "wide" else (4, 64)

    def step(rows):
        for _ in range(int(passes)):
            model(torch.randn(rows, *shape)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    rows = 1
    while min(seconds(lambda rows=rows: step(rows)) for _ in range(3)) < 0.95 * STEP_S:
        rows += max(rows // 8, 1)
    times = {True: [], False: []}
    for number in range(2 * PAIRS):
        is_on = number % 4 in (0, 3)
        guard.is_on = is_on
        times[is_on].append(seconds(lambda: step(rows)))
    assert guard.is_on
    ratios = [on / off for on, off in zip(times[True], times[False], strict=True)]
    weights = [weight.numel() for weight in model.parameters()]
    low, _, high = statistics.quantiles(ratios)
    spread = 1.57 * (high - low) / len(ratios) ** 0.5  # The 95% interval of a median.
    found = {"ratio": statistics.median(ratios), "spread": spread, "step": statistics.median(times[False])}
    return found | {"tensors": len(weights), "elements": sum(weights)}


dist.init_process_group("gloo")
print("FIGURES", json.dumps(time_hooks() if sys.argv[1] == "hooks" else time_numerics(*sys.argv[1:])))
dist.destroy_process_group()
