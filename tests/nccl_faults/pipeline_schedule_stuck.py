"""The middle stage of a 1F1B schedule blocks in its forward."""

import queue

import torch
import torch.distributed as dist
from setting import FAULTY_STEP, device, is_broken, rank, steps
from torch.distributed.pipelining import PipelineStage, Schedule1F1B


class Stage(torch.nn.Linear):
    def forward(self, x):
        if is_broken and rank == 1 and step == FAULTY_STEP:
            queue.Queue().get()  # culprit
        return super().forward(x)


dist.init_process_group("nccl", device_id=device)
step = 0
# Emulated kernels compute nothing, so the stages can neither exchange their shapes nor vote that they need not.
given, made = (torch.ones(2, 8, device=device, requires_grad=needed) for needed in (rank > 0, True))
stage = PipelineStage(Stage(8, 8).to(device), rank, 3, device, input_args=given, output_args=made)
stage._warmup_backward_result = lambda **_: torch.tensor(1)
schedule = Schedule1F1B(stage, 4, loss_fn=lambda output, target: (output - target).sum())
x = torch.ones(8, 8, device=device)
for step in steps():  # noqa: B007  The stage reads it.
    schedule.step(*[x] * (rank == 0), target=x if rank == 2 else None)
    torch.cuda.synchronize()
