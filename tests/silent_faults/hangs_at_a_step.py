"""Rank 1 blocks while it loads the batch of step 37."""

import queue

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = DistributedDataParallel(nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.ReLU(), nn.Linear(16, 4)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(10**6):
    if (rank, step) == (1, 37):
        print("READY", flush=True)
        queue.Queue().get()
    model(torch.randn(8, 16)).square().mean().backward()
    optimizer.step()
