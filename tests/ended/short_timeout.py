"""Rank 1 blocks, and its peers time out before their wait counts as a stall."""
import datetime
import queue

import torch
import torch.distributed as dist

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
rank = dist.get_rank()
group = dist.new_group(timeout=datetime.timedelta(seconds=1.5))
for step in range(50):
    if (rank, step) == (1, 5):
        print("READY", flush=True)
        queue.Queue().get()  # culprit
    dist.all_reduce(torch.ones(8), group=group)
dist.destroy_process_group()
