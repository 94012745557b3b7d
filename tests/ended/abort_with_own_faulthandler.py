"""As larger_tensor, in a job with its own faulthandler. The rank that gloo aborts is innocent, and leaves no look."""
import faulthandler

import torch
import torch.distributed as dist

faulthandler.enable()
dist.init_process_group("gloo")
rank = dist.get_rank()
for step in range(50):
    if (rank, step) == (2, 5):
        print("READY", flush=True)
    dist.all_reduce(torch.ones(4096 if (rank, step) == (2, 5) else 512))
