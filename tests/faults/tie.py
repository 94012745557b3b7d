"""Two ranks call barrier, and two all_reduce."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
dist.barrier()
print("READY", flush=True)
if dist.get_rank() < 2:
    dist.barrier()  # culprit
else:
    dist.all_reduce(torch.ones(8))  # culprit
