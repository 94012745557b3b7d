"""Rank 1 loads slowly, with timing on. Rank 0 reads its loss before backward, and is not slow."""

import time

import torch
import torch.distributed as dist
from setting import device, is_broken, rank, steps
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("nccl")
model = DistributedDataParallel(torch.nn.Linear(16, 16).to(device))
for step in steps():
    time.sleep(0.25 if is_broken and rank == 1 else 0)  # culprit
    loss = model(torch.ones(4, 16, device=device)).sum()
    if rank == 0:
        last = f"{loss:.2f}"
    loss.backward()
    if step % 3 == 0:
        torch.cuda.synchronize()
