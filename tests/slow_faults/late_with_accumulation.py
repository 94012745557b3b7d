"""Rank 2 is late once in each step, which has six passes of several buckets each, and a barrier."""

import time

import torch
import torch.distributed as dist
from setting import is_broken, rank, steps

layers = torch.nn.Sequential(*[torch.nn.Linear(16, 16) for _ in range(3)])
model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.0005)
for _ in steps():
    time.sleep(0.25 if is_broken and rank == 2 else 0.01)  # culprit
    for _ in range(6):
        time.sleep(0.03)
        model(torch.ones(2, 16)).sum().backward()
    dist.barrier()
