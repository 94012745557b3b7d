"""Under blocking wait, rank 1 waits for rank 2 in a sub-group, and rank 0 for both in a barrier."""

import queue

import torch
import torch.distributed as dist
from setting import FAULTY_STEP, device, is_broken, rank, steps

dist.init_process_group("nccl")
pair = dist.new_group([1, 2])
x = torch.ones(64, device=device)
for step in steps():
    if is_broken and rank == 2 and step == FAULTY_STEP:
        queue.Queue().get()  # culprit
    if rank:
        dist.all_reduce(x, op=dist.ReduceOp.MAX, group=pair, async_op=True).wait()
    dist.barrier(device_ids=[device.index])
