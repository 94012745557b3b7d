"""Rank 3 catches an error, skips one batch, and so leaves the loop one all_reduce short."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
model = DistributedDataParallel(torch.nn.Linear(16, 1))
for step in range(8):
    try:
        if step == 4 and dist.get_rank() == 3:
            raise MemoryError
        model(torch.randn(4, 16)).sum().backward()
    except MemoryError:
        print("READY", flush=True)
dist.barrier()  # culprit
