"""Under mp.spawn, rank 1 raises. The parent ends the others."""
import os

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def train(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=3)
    for step in range(50):
        if (rank, step) == (1, 5):
            print("READY", flush=True)
            int("five")  # culprit
        dist.all_reduce(torch.ones(8))


if __name__ == "__main__":
    mp.spawn(train, (os.path.abspath("store"),), nprocs=3)
