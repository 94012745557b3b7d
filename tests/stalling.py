"""A job that steps quickly, and whose last rank stalls for as long as the file `stall` exists."""

import os
import time

import torch
import torch.distributed as dist


def load_batch(step):
    if step % 5 == 0 and dist.get_rank() == dist.get_world_size() - 1 and os.path.exists("stall"):
        print("STALLED", time.time(), flush=True)
        while os.path.exists("stall"):
            time.sleep(0.1)  # stalls here
    time.sleep(0.05)
    return torch.ones(8)


dist.init_process_group("gloo")
for step in range(1, 100_000):
    batch = load_batch(step)
    batch[0] = os.path.exists("stop")
    dist.all_reduce(batch)
    if step == 8 and dist.get_rank() == 0:
        print("READY", flush=True)
    if batch[0]:
        break
dist.destroy_process_group()
