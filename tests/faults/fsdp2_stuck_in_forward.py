"""Under FSDP2, a layer of rank 2 sleeps."""

import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


class Block(torch.nn.Linear):
    def forward(self, x):
        if step == 3 and dist.get_rank() == 2:
            print("READY", flush=True)
            time.sleep(3600)  # culprit
        return super().forward(x)


dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
model = torch.nn.Sequential(torch.nn.Linear(16, 16), Block(16, 16), torch.nn.Linear(16, 8))
for module in (*model, model):
    fully_shard(module, mesh=mesh)
for step in range(6):  # noqa: B007
    model(torch.randn(4, 16)).sum().backward()
