"""Rank 0 alone gathers a sharded weight, to log it."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (4,), mesh_dim_names=("tp",))
model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 8))
parallelize_module(model, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
for step in range(6):
    model(torch.ones(4, 16)).sum().backward()
    if step == 3 and dist.get_rank() == 0:
        print("READY", flush=True)
        print(model[0].weight.full_tensor().norm())  # culprit
