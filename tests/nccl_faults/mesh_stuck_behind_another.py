"""Rank 3 blocks. Rank 2 waits for it in tp, and rank 0 for rank 2 in dp."""

import queue

import torch
import torch.distributed as dist
from setting import FAULTY_STEP, device, is_broken, rank, steps
from torch.distributed.device_mesh import init_device_mesh

dist.init_process_group("nccl", device_id=device)
mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
x = torch.ones(64, device=device)
for step in steps():
    if is_broken and rank == 3 and step == FAULTY_STEP:
        queue.Queue().get()  # culprit
    dist.all_reduce(x, op=dist.ReduceOp.MAX, group=mesh.get_group("tp"))
    if x[0] < 0:
        break
    dist.all_reduce(x, op=dist.ReduceOp.MAX, group=mesh.get_group("dp"))
