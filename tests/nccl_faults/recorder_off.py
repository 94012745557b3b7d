"""With no recorder, only the groups' counters show that rank 2 is one collective behind."""

import queue

import torch
import torch.distributed as dist
from setting import FAULTY_STEP, device, is_broken, rank, steps

dist.init_process_group("nccl")
x = torch.ones(64, device=device)
for step in steps():
    if is_broken and rank == 2 and step == FAULTY_STEP:
        queue.Queue().get()  # culprit
    dist.all_reduce(x, op=dist.ReduceOp.MAX)
    x[0].item()
