"""Rank 2 blocks. Then every process gets SIGKILL at once, sidecars too, as under Slurm."""
import queue

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
for step in range(50):
    if (rank, step) == (2, 5):
        print("READY", flush=True)
        queue.Queue().get()  # culprit
    dist.all_reduce(torch.ones(8))
