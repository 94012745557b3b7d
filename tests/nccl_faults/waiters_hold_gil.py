"""Ranks 0 and 1 wait for their devices in a call that keeps the GIL, so they cannot show their recorders."""

import ctypes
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
    ctypes.PyDLL(None).cudaDeviceSynchronize()
