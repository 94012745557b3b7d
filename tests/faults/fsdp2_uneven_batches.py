"""Under FSDP2, rank 1 has one batch more than the rest."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 8))
for module in (*model, model):
    fully_shard(module, mesh=mesh)
for step in range(5 if dist.get_rank() == 1 else 4):
    if step == 4:
        print("READY", flush=True)
    model(torch.randn(4, 16)).sum().backward()  # culprit
dist.barrier()
