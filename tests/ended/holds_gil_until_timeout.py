"""Rank 1 sleeps in native code with the GIL, until its peers time out."""
import ctypes
import datetime

import torch
import torch.distributed as dist

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=10))
rank = dist.get_rank()
for step in range(50):
    if (rank, step) == (1, 5):
        print("READY", flush=True)
        ctypes.PyDLL(None).sleep(3600)  # culprit
    dist.all_reduce(torch.ones(8))
dist.destroy_process_group()
