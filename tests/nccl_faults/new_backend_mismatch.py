"""On nccl2, which records nothing by itself, rank 0 broadcasts where the others reduce."""

import torch
import torch.distributed as dist
from setting import FAULTY_STEP, device, is_broken, rank, steps

dist.init_process_group("nccl2", device_id=device)
x = torch.ones(64, device=device)
for step in steps():
    if is_broken and rank == 0 and step == FAULTY_STEP:
        dist.broadcast(x, 0)  # culprit
    dist.all_reduce(x, op=dist.ReduceOp.MAX)
    x[0].item()  # then
