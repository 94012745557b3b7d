"""Rank 2 skips a new_group. Rank 0, which is no member, holds the GIL as it waits in that call."""

import torch
import torch.distributed as dist
from setting import FAULTY_STEP, device, is_broken, rank, steps

dist.init_process_group("nccl", device_id=device)
x = torch.ones(64, device=device)
for step in steps():
    if step == FAULTY_STEP and not (is_broken and rank == 2):
        dist.new_group([1, 2])
    dist.all_reduce(x, op=dist.ReduceOp.MAX)  # culprit
    x[0].item()  # then
