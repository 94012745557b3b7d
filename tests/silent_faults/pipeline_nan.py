"""The middle stage of a pipeline makes a NaN, which the last stage has in its loss."""

import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

is_broken = "healthy" not in sys.argv
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)


class Stage(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (torch.nan if is_broken and (rank, step) == (1, 10) else 1)


step, model = 0, Stage(16, 16)
schedule = ScheduleGPipe(PipelineStage(model, rank, 3, torch.device("cpu")), 2, loss_fn=nn.functional.mse_loss)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(10**6):
    time.sleep(0.01)
    schedule.step(*[torch.randn(8, 16)] * (rank == 0), target=torch.randn(8, 16) if rank == 2 else None)
    optimizer.step()
    optimizer.zero_grad()
    if step == 30:
        print("READY", flush=True)
