"""No fault: sizes, shapes, roots' arguments and call sites differ in every way that is allowed."""

import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
print("READY", flush=True)
while True:
    dist.all_to_all_single(
        torch.empty(sum(range(1, world + 1))),
        torch.ones(world * (rank + 1)),
        [*range(1, world + 1)],
        [rank + 1] * world,
    )
    dist.gather(torch.ones(4), [torch.ones(4) for _ in range(world)] if rank == 1 else None, dst=1)
    dist.scatter(torch.ones(()), [torch.ones(()) for _ in range(world)] if rank == 2 else None, src=2)
    if rank:
        dist.all_reduce(torch.ones(2, 2))
    else:
        dist.all_reduce(torch.ones(4))
    dist.all_gather_object([None] * world, "x" * rank)
    dist.monitored_barrier()
    time.sleep(0.05)
