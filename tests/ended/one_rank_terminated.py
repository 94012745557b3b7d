"""Rank 1 alone gets SIGTERM. The launcher may end its peers before they notice."""
import os
import signal

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
for step in range(50):
    if (rank, step) == (1, 5):
        print("READY", flush=True)
        os.kill(os.getpid(), signal.SIGTERM)
    dist.all_reduce(torch.ones(8))
dist.destroy_process_group()
