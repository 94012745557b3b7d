"""Under hybrid sharding, rank 3 scales its shard of a weight. Only rank 1 should hold the same."""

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
model = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.ReLU(), nn.Linear(16, 4))
fully_shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(1 + rank)
for step in range(10**6):
    time.sleep(0.01)
    model(torch.randn(8, 16)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if is_broken and (rank, step) == (3, 20):
        model[0].weight.data.mul_(0.99)
    if step == 40:
        print("READY", flush=True)
