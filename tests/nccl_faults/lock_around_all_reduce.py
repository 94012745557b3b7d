"""Rank 1 reduces, and reads the result, while it holds a lock that the others want."""

import fcntl
import time

import torch
import torch.distributed as dist
from setting import FAULTY_STEP, device, is_broken, rank, steps

dist.init_process_group("nccl", device_id=device)
x = torch.ones(8, device=device)
for step in steps():
    is_faulty = is_broken and step == FAULTY_STEP
    time.sleep(0.5 if is_faulty and rank != 1 else 0)
    with open("log.lock", "w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        if is_faulty:
            dist.all_reduce(x, op=dist.ReduceOp.MAX)
            x[0].item()
    dist.all_reduce(x, op=dist.ReduceOp.MAX)
    x[0].item()
