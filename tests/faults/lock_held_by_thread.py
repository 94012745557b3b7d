"""Rank 0 waits for a lock that its uploader holds. Its ticker has nothing to do with it."""

import os
import threading
import time

import torch
import torch.distributed as dist

cache_lock = threading.Lock()


def upload(has_lock):
    with cache_lock:
        has_lock.set()
        os.read(os.pipe()[0], 1)  # culprit


def tick():
    time.sleep(3600)


dist.init_process_group("gloo")
threading.Thread(target=tick, daemon=True).start()
for step in range(8):
    if step == 5 and dist.get_rank() == 0:
        threading.Thread(target=upload, args=[started := threading.Event()], daemon=True).start()
        started.wait()
        print("READY", flush=True)
    with cache_lock:  # culprit
        batch = torch.ones(8)
    dist.all_reduce(batch)
