"""The launcher gets SIGTERM, and each rank's handler exits with an error."""
import os
import signal
import sys
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()


def give_up(number, frame):
    sys.exit(1)


signal.signal(signal.SIGTERM, give_up)
for step in range(10**6):
    if (rank, step) == (1, 5):
        print("READY", flush=True)
        os.kill(os.getppid(), signal.SIGTERM)
    time.sleep(0.05)
    dist.all_reduce(torch.ones(8))
dist.destroy_process_group()
