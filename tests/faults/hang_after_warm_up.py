"""A first step of five seconds is no excuse for a later stall elsewhere."""

import time

import torch
import torch.distributed as dist


def warm_up():
    time.sleep(5)


dist.init_process_group("gloo")
dist.barrier()
warm_up()
for step in range(50):
    if step == 40 and dist.get_rank() == 1:
        print("READY", flush=True)
        time.sleep(3600)  # culprit
    dist.all_reduce(torch.ones(8))
