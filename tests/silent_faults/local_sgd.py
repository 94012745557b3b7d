"""Replicas part on purpose, and are averaged at every twentieth step."""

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
torch.manual_seed(1 + rank)
for step in range(10**6):
    time.sleep(0.01)
    with model.no_sync():
        model(torch.randn(8, 16)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    for weight in model.parameters() if step % 20 == 19 else ():
        dist.all_reduce(weight.data.div_(2))
    if step == 150:
        print("READY", flush=True)
