"""Rank 0 waits for a shard from each rank, and rank 2 has none to write. Nothing shows that it should."""

import os
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
dist.barrier()
if rank != 2:
    torch.save(torch.ones(8), f"shard{rank}.pt")
print("READY", flush=True)
for other in range(3 if rank == 0 else 0):
    while not os.path.exists(f"shard{other}.pt"):
        time.sleep(0.1)
dist.barrier()
