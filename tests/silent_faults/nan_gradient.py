"""The loss stays finite. On rank 1 it holds a root of 0, whose gradient is not."""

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
model = DistributedDataParallel(nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.ReLU(), nn.Linear(16, 4)))
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(1 + rank)
for step in range(10**6):
    time.sleep(0.01)
    weights = torch.zeros(1) if is_broken and (rank, step) == (1, 25) else torch.ones(1)
    loss = (model(torch.randn(8, 16)).square() * weights).mean().sqrt()
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    if step == 60:
        print("READY", flush=True)
