"""Every rank meets the same bug."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
dist.all_reduce(torch.ones(8))
print("READY", flush=True)
dist.barrier()
torch.ones(20).view(8, -1)  # culprit
