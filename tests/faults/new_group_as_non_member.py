"""Rank 3 skips a group that it is not in, and from then on names its groups differently."""

import torch.distributed as dist

dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() != 3:
    dist.new_group([0, 1])
print("READY", flush=True)
dist.new_group([0, 1, 2, 3])  # culprit
