"""Rank 1 blocks before the first all_to_all. The others' entries read as completed while NCCL connects."""

import queue

import torch
import torch.distributed as dist
from setting import FAULTY_STEP, device, is_broken, rank, steps

dist.init_process_group("nccl", device_id=device)
x = torch.ones(12, device=device)
for step in steps():
    if is_broken and rank == 1 and step == FAULTY_STEP:
        queue.Queue().get()  # culprit
    if step >= FAULTY_STEP:
        dist.all_to_all_single(x.clone(), x)
    dist.all_reduce(x, op=dist.ReduceOp.MAX)
    x[0].item()
