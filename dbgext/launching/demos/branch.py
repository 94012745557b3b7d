"""A batch with an outlier is skipped, but only by the rank that has it. The job waits at its start for a console."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)
batches = torch.randn(20, 16)
batches[12, 5] *= 1000 if rank == 2 else 1


def train(limit: float) -> None:
    weight = torch.zeros(16)
    breakpoint()
    for step, batch in enumerate(batches):
        loss = (batch - weight).square().mean()
        if rank == 0:
            print(f"step {step}: loss {loss:.3f}")
        if loss > limit:
            continue
        gradient = weight - batch
        dist.all_reduce(gradient)
        weight -= 0.01 * gradient
    dist.barrier()


print("READY", flush=True)
train(limit=10.0)
dist.destroy_process_group()
