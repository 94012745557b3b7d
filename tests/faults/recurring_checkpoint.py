"""No fault: rank 0 takes four seconds for a checkpoint every 700 steps, and so the ring wraps between them."""

import itertools
import time

import torch
import torch.distributed as dist


def save_checkpoint():
    time.sleep(4)


dist.init_process_group("gloo")
for step in itertools.count(1):
    for _ in range(3):
        dist.all_reduce(torch.ones(8))
    if step % 700 == 0 and dist.get_rank() == 0:
        print("READY" if step > 700 else "first", flush=True)
        save_checkpoint()
