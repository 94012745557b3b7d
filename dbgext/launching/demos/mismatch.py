"""Rank 2 has a stale config, and gathers the metric that the others reduce."""

import torch
import torch.distributed as dist


def average_metric(metric: torch.Tensor, config: dict[str, str]) -> torch.Tensor:
    if config["metrics"] == "gather":
        parts = [torch.empty_like(metric) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, metric)
        return torch.stack(parts).mean(0)
    dist.all_reduce(metric)
    return metric / dist.get_world_size()


def train(steps: int) -> None:
    config = {"metrics": "gather" if dist.get_rank() == 2 else "reduce"}
    for step in range(steps):
        gradients = torch.full((64,), float(step))
        dist.all_reduce(gradients)
    print("READY", flush=True)
    average_metric(torch.tensor([0.25, 0.5]), config)


dist.init_process_group("gloo")
train(steps=6)
dist.destroy_process_group()
