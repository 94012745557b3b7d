"""The first stage blocks before its first send. The others are connecting, which no recorder shows."""

import threading

import torch
import torch.distributed as dist
from setting import device, is_broken, rank, ready, steps

dist.init_process_group("nccl")
x = torch.ones(64, device=device)
if is_broken and rank == 0:
    ready()
    threading.Event().wait()  # culprit
for _ in steps():
    if rank > 0:
        dist.recv(x, rank - 1)
    if rank < 2:
        dist.send(x, rank + 1)
    x[0].item()
