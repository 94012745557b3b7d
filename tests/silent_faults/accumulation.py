"""Four passes make a step. One target of rank 2 is infinite, and a mask always is."""

import contextlib
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

is_broken = "healthy" not in sys.argv
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.ReLU(), nn.Linear(16, 4))

    def forward(self, x, mask):
        return (self.body(x) + mask).softmax(-1)


model = DistributedDataParallel(Masked())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
mask = torch.tensor([0, 0, 0, -torch.inf])
torch.manual_seed(1 + rank)
for step in range(10**6):
    time.sleep(0.01)
    for part in range(4):
        target = torch.rand(8, 4)
        if is_broken and (rank, step, part) == (2, 30, 1):
            target[0, 0] = torch.inf
        with model.no_sync() if part < 3 else contextlib.nullcontext():
            (model(torch.randn(8, 16), mask=mask) - target).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == 60:
        print("READY", flush=True)
