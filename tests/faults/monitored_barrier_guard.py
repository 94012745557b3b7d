"""After two monitored barriers that all make, rank 2 makes a third."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
for _ in range(2):
    dist.monitored_barrier()
    dist.all_reduce(torch.ones(8))
if dist.get_rank() == 2:
    print("READY", flush=True)
    dist.monitored_barrier()  # culprit
dist.all_reduce(torch.ones(8))
