"""Rank 0 sends with one tag and rank 1 receives with another, both through handles."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
for step in range(5):
    if step == 3 and rank == 1:
        print("READY", flush=True)
    if rank < 2:
        tag = step + (step == 3 and rank == 1)
        (dist.irecv if rank else dist.isend)(torch.ones(4), 1 - rank, tag=tag).wait()  # culprit
    dist.barrier()
