"""In a 1F1B schedule, stage 2 waits for an event that nobody sets."""

import threading

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, Schedule1F1B


class Stage(torch.nn.Linear):
    def forward(self, x):
        if step == 2 and rank == 2:
            print("READY", flush=True)
            threading.Event().wait()  # culprit
        return super().forward(x)


dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
stage = PipelineStage(Stage(8, 8), rank, world, torch.device("cpu"))
schedule = Schedule1F1B(stage, 4, loss_fn=torch.nn.functional.mse_loss)
for step in range(5):  # noqa: B007
    inputs = [torch.randn(8, 8)] if rank == 0 else []
    schedule.step(*inputs, target=torch.zeros(8, 8) if rank == world - 1 else None)
