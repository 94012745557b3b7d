"""Seeded training in each mode that `--numerics` must not change. It writes losses, warnings and the compiler's counts.

Arguments: the prefix of the files to write, the number of steps, and the compiler's back end.
"""

import contextlib
import copy
import io
import sys
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.flop_counter import FlopCounterMode

prefix, steps, backend = sys.argv[1], int(sys.argv[2]), sys.argv[3]


class Layers(nn.Sequential):
    def forward(self, x):  # The compiler leaves torch's own `forward` alone under a wrapper.
        for layer in self:
            x = layer(x)
        return x


def layers():
    torch.manual_seed(0)
    made = Layers(nn.Linear(16, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 4))
    torch.manual_seed(1 + dist.get_rank())
    return made


def train(model, passes=1, scaler=None, wrap_step=lambda step: step, make_optimizer=torch.optim.AdamW):
    optimizer = make_optimizer(model.parameters())
    update = wrap_step(lambda: (scaler.step(optimizer), scaler.update()) if scaler else optimizer.step())
    for _ in range(steps):
        for left in reversed(range(passes)):
            with model.no_sync() if left else contextlib.nullcontext():
                with torch.autocast("cpu", torch.float16, enabled=scaler is not None):
                    loss = model(torch.randn(8, 16)).float().square().mean()
                (scaler.scale(loss) if scaler else loss).backward()
            yield loss.item().hex()
        update()
        optimizer.zero_grad()


class PlainDescent(torch.optim.Optimizer):
    """Unlike torch's own, it compiles with no graph break."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.sub_(weight.grad, alpha=0.01)


def sharded():
    model, mesh = layers(), init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def compiled(function, **options):
    return torch.compile(function, backend=backend, **options)


def counted_saved_and_copied():
    model = layers()
    with FlopCounterMode(display=False) as counter:
        yield from train(model)
    torch.save(model, file := io.BytesIO())
    torch.utils.swap_tensors(copy.deepcopy(model)[0].bias, model[0].bias)
    yield f"{counter.get_total_flops()} operations, {len(file.getvalue())} bytes, {b'dbgext' in file.getvalue()}"


MODES = {
    "DDP": lambda: train(DistributedDataParallel(layers())),
    "FSDP2": lambda: train(sharded()),
    "accumulation": lambda: train(DistributedDataParallel(layers()), passes=3),
    "mixed precision": lambda: train(DistributedDataParallel(layers()), scaler=torch.amp.GradScaler("cpu", 2.0**22)),
    "fullgraph": lambda: train(DistributedDataParallel(compiled(layers(), fullgraph=True))),
    "compiled wrapper": lambda: train(compiled(DistributedDataParallel(layers()))),
    "compiled optimizer": lambda: train(DistributedDataParallel(layers()), wrap_step=compiled),
    "compiled scaler": lambda: train(layers(), scaler=torch.amp.GradScaler("cpu"), wrap_step=compiled),
    "fullgraph optimizer": lambda: train(
        layers(), wrap_step=lambda step: compiled(step, fullgraph=True), make_optimizer=PlainDescent
    ),
    "counted, saved and copied": counted_saved_and_copied,
}

dist.init_process_group("gloo")
with open(f"{prefix}{dist.get_rank()}", "w") as log:
    for name, run in MODES.items():
        torch.compiler.reset()
        counters.clear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            print(name, "losses:", *run(), file=log)
        breaks = sum(counters["graph_break"].values())
        print(name, "compiler:", breaks, "breaks", dict(counters["stats"]), file=log)
        print(name, "frames:", counters["frames"]["total"], file=log)
        print(name, "warnings:", sorted({str(each.message)[:200] for each in caught}), file=log)
dist.destroy_process_group()
