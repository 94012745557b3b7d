"""Rank 0 has fewer batches, and ends well. Its peers lose it."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
for step in range(5 if rank == 0 else 50):
    dist.all_reduce(torch.ones(8))
print("READY", flush=True)
