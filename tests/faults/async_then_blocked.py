"""Rank 1 has an async all_reduce pending, but it is a queue that it waits for. That is no cycle."""

import queue

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
stats = dist.new_group(group_desc="stats")
for step in range(6):
    if step == 3 and dist.get_rank() == 1:
        early = dist.all_reduce(torch.ones(2), group=stats, async_op=True)
        print("READY", flush=True)
        queue.Queue().get()  # culprit
    handles = [dist.all_reduce(torch.ones(8), async_op=True) for _ in range(3)]
    for handle in handles:
        handle.wait()
    dist.all_reduce(torch.ones(2), group=stats)
