"""Rank 1 computes on its host at each step. No host waits for its device, so the others run far ahead."""

import time

import torch
import torch.distributed as dist
from setting import device, is_broken, rank, steps

dist.init_process_group("nccl")
x = torch.ones(64, device=device)
for _ in steps():
    end = time.monotonic() + 0.2 * (is_broken and rank == 1)
    sum(1 for _ in iter(lambda: time.monotonic() < end, False))  # noqa: B023  # culprit
    dist.all_reduce(x, op=dist.ReduceOp.MAX)
