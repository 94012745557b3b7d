"""Rank 2 holds up the others once, and moves on. Then every process gets SIGKILL at once, sidecars too."""
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
for step in range(10**6):
    if (rank, step) == (2, 5):
        time.sleep(5)
        print("READY", flush=True)
    time.sleep(0.05)
    dist.all_reduce(torch.ones(8))
