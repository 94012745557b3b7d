"""On a mesh, tensor-parallel ranks rightly share their data. Here the data-parallel ones do too."""

import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

is_broken = "healthy" not in sys.argv
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4))
parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
fully_shard(model, mesh=mesh["dp"])
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(1 if is_broken else 1 + mesh["dp"].get_local_rank())
for step in range(10**6):
    time.sleep(0.01)
    x = torch.randn(8, 16)
    model(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == 40:
        print("READY", flush=True)
