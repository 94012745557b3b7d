"""The others poll a handle, and never wait. Rank 3 spins."""

import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
for step in range(8):
    if step == 5 and dist.get_rank() == 3:
        print("READY", flush=True)
        [time.sleep(0.01) for _ in range(10**6)]  # culprit
    handle = dist.all_reduce(torch.ones(8), async_op=True)
    while not handle.is_completed():
        time.sleep(0.005)
