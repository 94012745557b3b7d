"""No wrapper declares replicas. Rank 2 clamps a weight, once."""

import sys
import time

import torch
import torch.distributed as dist
from torch import nn

is_broken = "healthy" not in sys.argv
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.ReLU(), nn.Linear(16, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
torch.manual_seed(1 + rank)
for step in range(10**6):
    time.sleep(0.01)
    model(torch.randn(8, 16)).square().mean().backward()
    for weight in model.parameters():
        dist.all_reduce(weight.grad)
    optimizer.step()
    optimizer.zero_grad()
    if is_broken and (rank, step) == (2, 20):
        model[0].weight.data.clamp_(-0.1, 0.1)
    if step == 70:
        print("READY", flush=True)
