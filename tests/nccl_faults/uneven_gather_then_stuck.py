"""After many gathers and scatters of uneven sizes, whose inner entries never end, rank 1 blocks."""

import queue

import torch
import torch.distributed as dist
from setting import FAULTY_STEP, device, is_broken, rank, steps

dist.init_process_group("nccl")
for step in steps():
    if is_broken and rank == 1 and step == FAULTY_STEP:
        queue.Queue().get()  # culprit
    own, parts = torch.ones(4 + rank, device=device), [torch.ones(4 + peer, device=device) for peer in range(3)]
    for _ in range(8):
        dist.all_gather(parts, own)
        dist.reduce_scatter(own, parts, op=dist.ReduceOp.MAX)
    own[0].item()
