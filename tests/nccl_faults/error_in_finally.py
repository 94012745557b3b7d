"""Rank 2 raises, and its barrier in `finally` meets the others' all_reduce."""

import torch
import torch.distributed as dist
from setting import FAULTY_STEP, device, rank, steps

dist.init_process_group("nccl", device_id=device)
x, labels = torch.ones(8, device=device), []
try:
    for step in steps():
        if rank == 2 and step == FAULTY_STEP:
            labels.pop()
        dist.all_reduce(x, op=dist.ReduceOp.MAX)
        x[0].item()
finally:
    dist.barrier()
