"""Ranks 0 and 1 wait for their devices with nothing pending, as after a replayed graph. Rank 2 is blocked."""

import queue

import torch
import torch.distributed as dist
from setting import FAULTY_STEP, device, rank, steps

dist.init_process_group("nccl")
x = torch.ones(64, device=device)
for step in steps():
    dist.all_reduce(x, op=dist.ReduceOp.MAX)
    if step == FAULTY_STEP:
        if rank == 2:
            queue.Queue().get()
        torch.cuda._sleep(10**13)
    x[0].item()
