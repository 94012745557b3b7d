"""Rank 1 asks for more memory than there is."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
for step in range(50):
    if (rank, step) == (1, 5):
        print("READY", flush=True)
        torch.empty(1 << 50)  # culprit
    dist.all_reduce(torch.ones(8))
dist.destroy_process_group()
