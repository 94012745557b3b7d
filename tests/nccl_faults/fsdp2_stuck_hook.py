"""Under FSDP2, a gradient hook blocks on rank 1, between two of backward's collectives."""

import threading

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


def inspect(gradient):
    if is_broken and rank == 1 and step == FAULTY_STEP:
        threading.Event().wait()  # culprit


def watch(module, inputs, output):
    output.register_hook(inspect)


model[1].register_forward_hook(watch)
for step in steps():  # noqa: B007  The hook reads it.
    loss = model(torch.ones(2, 12, device=device)).sum()
    loss.backward()
    loss.item()
