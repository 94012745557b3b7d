"""Rank 0 waits for a key from each rank. Rank 2 has nothing to save, and sets none."""

import itertools
import sys
import time

import torch.distributed as dist

is_broken = "healthy" not in sys.argv
dist.init_process_group("gloo")
rank = dist.get_rank()
for step in itertools.count():
    store = dist.PrefixStore(str(step), dist.distributed_c10d._get_default_store())
    if step == 5:
        print("READY", flush=True)
    time.sleep(0.1)
    if not (is_broken and step == 5 and rank == 2):
        store.set(f"saved/{rank}", "")
    if rank == 0:
        store.wait([f"saved/{other}" for other in range(4)])
    dist.barrier()  # culprit
