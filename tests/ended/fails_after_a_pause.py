"""Rank 0 holds up the others once, and moves on. Then rank 2 raises."""
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
for step in range(50):
    if (rank, step) == (0, 5):
        time.sleep(4)
    if (rank, step) == (2, 8):
        print("READY", flush=True)
        int("five")  # culprit
    dist.all_reduce(torch.ones(8))
