"""A pipeline of sends and receives, whose last stage is slow. The first always comes last to the all_reduce.

In the twin the last stage takes 1.3 times as long as the others.
"""

import time

import torch
import torch.distributed as dist
from setting import is_broken, rank, size, steps

seconds = 0.04 if rank < size - 1 else 0.16 if is_broken else 0.052
activation = torch.ones(8)
for _ in steps():
    if rank > 0:
        dist.recv(activation, rank - 1)
    time.sleep(seconds)  # culprit
    if rank < size - 1:
        dist.send(activation, rank + 1)
        dist.recv(activation, rank + 1)
        time.sleep(0.005)
    if rank > 0:
        dist.send(activation, rank - 1)
    dist.all_reduce(torch.ones(1))
