"""Rank 1 does not make the groups that the others split off."""

import torch
import torch.distributed as dist
from setting import FAULTY_STEP, device, is_broken, rank, steps

dist.init_process_group("nccl", device_id=device)
x = torch.ones(64, device=device)
for step in steps():
    if step == FAULTY_STEP and not (is_broken and rank == 1):
        dist.split_group(split_ranks=[[0, 1], [2, 3]])
    dist.all_reduce(x, op=dist.ReduceOp.MAX)  # culprit
    x[0].item()  # then
