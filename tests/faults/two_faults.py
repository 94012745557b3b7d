"""In one group rank 1 calls another op. In the other, independently, rank 4 sleeps."""

import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
group, _ = dist.new_subgroups(3)
for step in range(6):
    if step == 3 and rank == 1:
        dist.barrier(group)  # culprit
    if step == 4 and rank >= 3:
        time.sleep(0.5)  # So that this fault is the later one.
    if step == 4 and rank == 4:
        print("READY", flush=True)
        time.sleep(3600)  # culprit
    dist.all_reduce(torch.ones(8), group=group)
dist.barrier()
