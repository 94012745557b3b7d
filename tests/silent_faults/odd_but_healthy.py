"""Sharded optimizer state, running statistics, a probe that only rank 0 trains, and batches that are left out."""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = DistributedDataParallel(nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Linear(16, 4)))
optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
probe = nn.Linear(4, 1)
probe_optimizer = torch.optim.SGD(probe.parameters(), lr=0.01)
torch.manual_seed(1 + rank)
for step in range(10**6):
    time.sleep(0.01)
    features = model(torch.randn(8, 16))
    (features.square().mean() * (torch.nan if (rank, step % 10) == (1, 3) else 1)).backward()
    if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
        optimizer.step()
    optimizer.zero_grad()
    for _ in range(3 if rank == 0 and step % 20 == 5 else 0):
        probe(features.detach()).square().mean().backward()
        probe_optimizer.step()
    if step == 60:
        print("READY", flush=True)
