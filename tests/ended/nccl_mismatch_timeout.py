"""Rank 0 calls another collective, until the watchdog ends the job."""
import datetime
import os

import torch
import torch.distributed as dist

rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl", timeout=datetime.timedelta(seconds=12))
for step in range(50):
    if (rank, step) == (0, 5):
        print("READY", flush=True)
        dist.broadcast(torch.ones(8, device="cuda"), 0)  # culprit
    x = torch.ones(8, device="cuda")
    dist.all_reduce(x)
    x[0].item()
dist.destroy_process_group()
