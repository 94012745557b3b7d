"""Rank 0 blocks. The other hosts never wait for their devices, and go on queueing steps."""

import queue
import time

import torch
import torch.distributed as dist
from setting import FAULTY_STEP, device, is_broken, rank, steps

dist.init_process_group("nccl")
x = torch.ones(64, device=device)
for step in steps():
    if is_broken and rank == 0 and step == FAULTY_STEP:
        queue.Queue().get()  # culprit
    time.sleep(0.2)
    dist.all_reduce(x, op=dist.ReduceOp.MAX)
