"""Rank 3 takes five times as long to load each batch."""

import time

import torch
import torch.distributed as dist


def load_batch(rank: int) -> torch.Tensor:
    time.sleep(0.25 if rank == 3 else 0.05)
    return torch.randn(16)


dist.init_process_group("gloo")
print("READY", flush=True)
for _ in range(20_000):
    dist.all_reduce(load_batch(dist.get_rank()))
dist.destroy_process_group()
