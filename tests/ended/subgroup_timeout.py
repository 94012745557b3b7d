"""Rank 3 blocks. Rank 2 waits for it in a pair, and ranks 0-1 time out first, waiting for both."""
import datetime
import queue

import torch
import torch.distributed as dist

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=10))
rank = dist.get_rank()
pair = dist.new_group([2, 3], timeout=datetime.timedelta(seconds=60))
for step in range(50):
    if (rank, step) == (3, 5):
        print("READY", flush=True)
        queue.Queue().get()  # culprit
    if rank >= 2:
        dist.all_reduce(torch.ones(8), group=pair)
    dist.all_reduce(torch.ones(8))
