"""Under FSDP2, rank 2 skips the backward of a bad batch."""

import torch
import torch.distributed as dist
from setting import FAULTY_STEP, device, is_broken, rank, steps
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

dist.init_process_group("nccl", device_id=device)
mesh = init_device_mesh("cuda", (dist.get_world_size(),))
model = torch.nn.Sequential(*(torch.nn.Linear(12, 12) for _ in range(3))).to(device)
for module in (*model, model):
    fully_shard(module, mesh=mesh)
for step in steps():
    loss = model(torch.ones(2, 12, device=device)).sum()  # culprit
    loss.item()  # then
    if not (is_broken and rank == 2 and step == FAULTY_STEP):
        loss.backward()
