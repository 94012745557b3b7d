"""The middle stage sends a shorter batch than the last one expects."""

import torch
import torch.distributed as dist
from setting import FAULTY_STEP, device, is_broken, rank, steps

dist.init_process_group("nccl")
x = torch.ones(64, device=device)
for step in steps():
    if rank > 0:
        dist.recv(x, rank - 1)  # culprit
    if rank < 2:
        dist.send(x[:32] if is_broken and rank == 1 and step == FAULTY_STEP else x, rank + 1)  # culprit
    x[0].item()  # then
