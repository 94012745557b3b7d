"""As Hydra does, every rank catches its error, prints it and exits. Rank 1's is the first."""
import sys
import traceback

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
try:
    for step in range(50):
        if (rank, step) == (1, 5):
            print("READY", flush=True)
            int("five")  # culprit
        dist.all_reduce(torch.ones(8))
except Exception:
    traceback.print_exc()
    sys.exit(1)
