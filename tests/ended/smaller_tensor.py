"""Rank 2 reduces a smaller tensor than its peers. gloo aborts whichever rank gets too much."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
for step in range(50):
    if (rank, step) == (2, 5):
        print("READY", flush=True)
        dist.all_reduce(torch.ones(8))  # culprit
    else:
        dist.all_reduce(torch.ones(512))
dist.destroy_process_group()
