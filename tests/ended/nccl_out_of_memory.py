"""Rank 1 asks its GPU for more memory than it has."""
import os

import torch
import torch.distributed as dist

rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
for step in range(50):
    if (rank, step) == (1, 5):
        print("READY", flush=True)
        torch.empty(1 << 36, device="cuda")  # culprit
    x = torch.ones(8, device="cuda")
    dist.all_reduce(x)
    x[0].item()
