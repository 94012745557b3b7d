"""Rank 1 gives up with sys.exit."""
import sys

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
for step in range(50):
    if (rank, step) == (1, 5):
        print("READY", flush=True)
        sys.exit(3)  # culprit
    dist.all_reduce(torch.ones(8))
dist.destroy_process_group()
