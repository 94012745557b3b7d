"""Rank 1 blocks. Long before the timeout, the launcher gets SIGTERM."""
import os
import queue
import signal
import threading

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
for step in range(50):
    if (rank, step) == (1, 5):
        print("READY", flush=True)
        threading.Timer(8, os.kill, (os.getppid(), signal.SIGTERM)).start()
        queue.Queue().get()  # culprit
    dist.all_reduce(torch.ones(8))
dist.destroy_process_group()
