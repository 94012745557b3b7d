"""The samples do not divide evenly, so rank 0 has one batch more than the rest."""

import torch
import torch.distributed as dist

import dbgext

dist.init_process_group("gloo")
samples = torch.arange(129.0)[dist.get_rank() :: dist.get_world_size()]
batches = samples.split(4)


@dbgext.handler
def shard(above: float = 0) -> dict[str, float]:
    return {"samples": len(samples), "batches": len(batches), "large": int((samples > above).sum())}


for batch in batches:
    gradient = batch.mean().repeat(16)
    dist.all_reduce(gradient)
print("READY", flush=True)
dist.barrier()
dist.destroy_process_group()
