"""Two stages that post their transfers ahead, with no collective. The first is slow."""

import time

import torch
import torch.distributed as dist
from setting import is_broken, rank, steps

MICROBATCHES = 4

for _ in steps():
    if rank == 0:
        sends = []
        for _ in range(MICROBATCHES):
            time.sleep(0.09 if is_broken else 0.03)  # culprit
            sends.append(dist.isend(torch.ones(8), 1))
        for send in sends:
            send.wait()
    else:
        for receive in [dist.irecv(torch.ones(8), 0) for _ in range(MICROBATCHES)]:
            receive.wait()
            time.sleep(0.03)
