"""Two of three ranks raise, and wait in a barrier that they registered with atexit. The third is innocent."""

import atexit

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
atexit.register(dist.barrier)
for step in range(8):
    if step == 5 and dist.get_rank() < 2:
        print("READY", flush=True)
        torch.load("missing.pt")
    dist.all_reduce(torch.ones(8))
