"""Rank 1 makes one barrier more, through the wrapper that all use. Only barriers follow, so every call fits."""

import sys
import time

import torch.distributed as dist

is_broken = "healthy" not in sys.argv


def synchronise():
    dist.barrier()


dist.init_process_group("gloo")
for step in range(12):
    synchronise()
    if step == 4 and (dist.get_rank() == 1 or not is_broken):
        synchronise()
print("READY", flush=True)
time.sleep(3600)
