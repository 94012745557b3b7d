"""No fault: every step takes four seconds, and each time another rank is the last by three of them."""

import itertools
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
dist.barrier()
for step in itertools.count():
    if step == 1:
        print("READY", flush=True)
    time.sleep(4 if step % dist.get_world_size() == dist.get_rank() else 1)
    dist.all_reduce(torch.ones(8))
