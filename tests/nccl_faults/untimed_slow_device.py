"""Rank 2's device is slow, so its host issues late too. Without timing, that looks like a rank that logs."""

import torch
import torch.distributed as dist
from setting import device, rank, steps

dist.init_process_group("nccl")
x = torch.ones(64, device=device)
for _ in steps():
    torch.cuda._sleep(2 * 10**8 if rank == 2 else 0)
    if x[0] < 0:
        break
    dist.all_reduce(x, op=dist.ReduceOp.MAX)
