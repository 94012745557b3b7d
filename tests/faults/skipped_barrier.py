"""Rank 3 returns before a barrier, and is one ahead from then on. That rank 0 goes first before it is legal."""

import torch
import torch.distributed as dist


def download(has_files):
    if has_files:
        return
    print("READY", flush=True)
    dist.barrier()


dist.init_process_group("gloo")
rank = dist.get_rank()
if rank != 0:
    dist.barrier()
if rank == 0:
    dist.barrier()
download(has_files=rank == 3)
dist.barrier()
dist.barrier()
dist.all_reduce(torch.ones(8))
