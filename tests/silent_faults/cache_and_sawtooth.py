"""Rank 0 fills a cache, rank 1 frees its buffer every 5 s, and rank 2 leaks now and then. The first steps are slow."""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = DistributedDataParallel(nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.ReLU(), nn.Linear(16, 4)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
kept = []
for step in range(10**6):
    time.sleep(0.2 if step < 5 else 0.04)
    model(torch.randn(8, 16)).square().mean().backward()
    optimizer.step()
    if (rank == 0 and step < 250) or rank == 1:
        kept.append(torch.ones(2**18))
    if rank == 1 and step % 120 == 0:
        kept.clear()
    if rank == 2 and step % 20 == 0:
        kept.append(torch.ones(2**21))
    if step == 450:
        print("READY", flush=True)
