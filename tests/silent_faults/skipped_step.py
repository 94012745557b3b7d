"""Rank 1 leaves out one step of its optimizer, so that its steps are numbered otherwise from then on."""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = DistributedDataParallel(nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.ReLU(), nn.Linear(16, 4)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
torch.manual_seed(1 + rank)
for step in range(10**6):
    time.sleep(0.01)
    model(torch.randn(8, 16)).square().mean().backward()
    if (rank, step) != (1, 10):
        optimizer.step()
    optimizer.zero_grad()
    if step == 40:
        print("READY", flush=True)
