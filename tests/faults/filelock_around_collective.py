"""Rank 1 reduces while it holds a lock that the others poll for. In the twin, each holds it for a while, in turn."""

import sys
import time

import torch
import torch.distributed as dist
from filelock import FileLock

is_broken = "healthy" not in sys.argv
dist.init_process_group("gloo")
dist.barrier()
time.sleep(0 if dist.get_rank() == 1 else 0.5)
with FileLock("cache.lock"):
    print("READY", flush=True)
    if is_broken:
        dist.all_reduce(torch.ones(8))  # culprit
    time.sleep(6)
time.sleep(3600)
