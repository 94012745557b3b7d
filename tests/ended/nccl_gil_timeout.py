"""Rank 1 keeps the GIL, so only torch's own dump has its collectives."""
import ctypes
import datetime
import os

import torch
import torch.distributed as dist

rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl", timeout=datetime.timedelta(seconds=12))
for step in range(50):
    if (rank, step) == (1, 5):
        print("READY", flush=True)
        ctypes.PyDLL(None).sleep(3600)  # culprit
    x = torch.ones(8, device="cuda")
    dist.all_reduce(x)
    x[0].item()
dist.destroy_process_group()
