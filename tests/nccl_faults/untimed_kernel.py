"""A kernel on rank 1 never ends, and without timing nothing shows whose it is."""

import torch
import torch.distributed as dist
from setting import FAULTY_STEP, device, rank, steps

dist.init_process_group("nccl")
x = torch.ones(64, device=device)
for step in steps():
    torch.cuda._sleep(10**13 if rank == 1 and step == FAULTY_STEP else 0)
    dist.all_reduce(x, op=dist.ReduceOp.MAX)
    x[0].item()
