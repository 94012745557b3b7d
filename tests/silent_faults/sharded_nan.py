"""Under FSDP2, a gradient of rank 1 is NaN. The other ranks own most of the weights that it spoils."""

import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

is_broken = "healthy" not in sys.argv
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model, mesh = (
    nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.ReLU(), nn.Linear(16, 4)),
    init_device_mesh("cpu", (3,)),
)
fully_shard(model[0], mesh=mesh)
fully_shard(model, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(1 + rank)
for step in range(10**6):
    time.sleep(0.01)
    weights = torch.zeros(1) if is_broken and (rank, step) == (1, 20) else torch.ones(1)
    (model(torch.randn(8, 16)).square() * weights).mean().sqrt().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == 50:
        print("READY", flush=True)
