"""Ranks 1 and 2 use two groups in opposite orders. Both hosts have issued both. Rank 0 waits behind them."""

import os

import torch
import torch.distributed as dist
from setting import FAULTY_STEP, device, is_broken, rank, steps

dist.init_process_group("nccl")
groups = [dist.new_group([1, 2], group_desc=name) for name in ("first", "second")]
x = torch.ones(64, device=device)
for step in steps():
    is_swapped = is_broken and rank == 2 and step == FAULTY_STEP
    for group in (groups[::-1] if is_swapped else groups) if rank else ():
        dist.all_reduce(x, op=dist.ReduceOp.MAX, group=group)  # culprit
    dist.all_reduce(x, op=dist.ReduceOp.MAX)
    print(x[0], file=open(os.devnull, "w"))  # noqa: SIM115  # then
