"""Rank 1 waits for its prefetch thread. It also has a thread that only sleeps."""

import queue
import threading
import time

import torch
import torch.distributed as dist
from setting import is_broken, rank, steps


def prefetch():
    while True:
        time.sleep(0.2 if is_broken and rank == 1 else 0.01)  # culprit
        batches.put(torch.ones(8))


def report():
    while True:
        time.sleep(0.33)


batches = queue.Queue(2)
threading.Thread(target=prefetch, name="prefetch", daemon=True).start()
if rank == 1:
    threading.Thread(target=report, name="reporter", daemon=True).start()
for _ in steps():
    batch = batches.get()  # then
    time.sleep(0.05)
    dist.all_reduce(batch)
