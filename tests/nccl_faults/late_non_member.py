"""With device_id, new_group needs rank 2, which is no member and is blocked."""

import queue

import torch
import torch.distributed as dist
from setting import FAULTY_STEP, device, is_broken, rank, steps

dist.init_process_group("nccl", device_id=device)
x = torch.ones(64, device=device)
for step in steps():
    if step == FAULTY_STEP:
        if is_broken and rank == 2:
            queue.Queue().get()  # culprit
        dist.new_group([0, 1])
    dist.all_reduce(x, op=dist.ReduceOp.MAX)
    x[0].item()
