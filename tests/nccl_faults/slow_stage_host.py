"""The middle stage of a pipeline has a slow host. In the twin it takes 1.3 times as long as the others."""

import time

import torch
import torch.distributed as dist
from setting import device, is_broken, rank, steps

dist.init_process_group("nccl", device_id=device)
x = torch.ones(8, device=device)
seconds = 0.04 if rank != 1 else 0.25 if is_broken else 0.052
for _ in steps():
    if rank > 0:
        dist.recv(x, rank - 1)
    time.sleep(seconds)  # culprit
    if rank < 2:
        dist.send(x, rank + 1)
        dist.recv(x, rank + 1)
    if rank > 0:
        dist.send(x, rank - 1)
    dist.all_reduce(x)
    torch.cuda.synchronize()
