"""Ctrl-C reaches the launcher."""
import os
import signal
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
for step in range(10**6):
    if (rank, step) == (1, 5):
        print("READY", flush=True)
        os.kill(os.getppid(), signal.SIGINT)
    time.sleep(0.05)
    dist.all_reduce(torch.ones(8))
dist.destroy_process_group()
