"""Every rank wraps its error in one of the same type, at the same line. Only rank 2's is its own."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
for step in range(50):
    try:
        if (rank, step) == (2, 5):
            print("READY", flush=True)
            int("five")  # culprit
        dist.all_reduce(torch.ones(8))
    except Exception as error:
        raise RuntimeError(f"step {step} failed") from error
