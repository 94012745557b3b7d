"""In a group of three, rank 2's tensor is longer. The hosts queue several more steps."""

import torch
import torch.distributed as dist
from setting import FAULTY_STEP, device, is_broken, rank, steps

dist.init_process_group("nccl")
trio = dist.new_group([1, 2, 3])
for step in steps():
    x = torch.ones(9 if is_broken and rank == 2 and step == FAULTY_STEP else 8, device=device)
    if rank:
        dist.all_reduce(x, group=trio)  # culprit
    dist.all_reduce(torch.ones(4, device=device))
    if step % 4 == 0:
        torch.cuda.synchronize()  # then
