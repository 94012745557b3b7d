"""Rank 3's ring no longer holds any entry of the group in which the others wait for it."""

import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
pair = dist.new_group([2, 3], group_desc="pair")
for _ in range(3):
    dist.barrier()
if rank >= 2:
    for _ in range(20):  # Transfers count in gloo's counters too.
        (dist.send if rank == 2 else dist.recv)(torch.ones(1), 5 - rank)
    for _ in range(2100):
        dist.all_reduce(torch.ones(1), group=pair)
if rank == 3:
    print("READY", flush=True)
    time.sleep(3600)  # culprit
dist.barrier()
