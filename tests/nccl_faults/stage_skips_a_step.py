"""The last stage of a pipeline skips a step, and so comes to the final barrier one receive short."""

import torch
import torch.distributed as dist
from setting import FAULTY_STEP, device, rank, ready

dist.init_process_group("nccl", device_id=device)
x = torch.ones(8, device=device)
dist.barrier()
for step in range(8):
    if rank == 2 and step == FAULTY_STEP:
        ready()
        continue
    if rank > 0:
        dist.recv(x, rank - 1)
    if rank < 2:
        dist.send(x, rank + 1)
    x[0].item()
dist.barrier()
