"""Ranks 0 and 1 both receive first, at the first use of their link. Rank 2 waits behind them."""

import torch
import torch.distributed as dist
from setting import FAULTY_STEP, device, is_broken, rank, steps

dist.init_process_group("nccl", device_id=device)
x = torch.ones(64, device=device)
for step in steps():
    if step >= FAULTY_STEP and rank < 2:
        for transfer in (dist.recv, dist.send) if rank or is_broken else (dist.send, dist.recv):
            transfer(x, 1 - rank)  # culprit
    dist.all_reduce(x, op=dist.ReduceOp.MAX)
    x[0].item()
