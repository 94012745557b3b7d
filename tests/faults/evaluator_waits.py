"""No fault: rank 0 waits at the end for the others, which train in a group of their own."""

import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
trainers = dist.new_group([1, 2, 3], group_desc="trainers")
print("READY", flush=True)
while dist.get_rank():
    time.sleep(0.05)
    dist.all_reduce(torch.ones(8), group=trainers)
dist.barrier()
