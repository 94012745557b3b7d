"""Rank 2 raises. On NCCL its peers notice nothing, and the launcher ends them."""
import os

import torch
import torch.distributed as dist

rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
for step in range(50):
    if (rank, step) == (2, 5):
        print("READY", flush=True)
        int("five")  # culprit
    x = torch.ones(8, device="cuda")
    dist.all_reduce(x)
    x[0].item()
dist.destroy_process_group()
