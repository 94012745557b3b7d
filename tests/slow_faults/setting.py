"""What these jobs share. Each has a healthy twin, which is the same script with the argument `healthy`."""

import itertools
import sys

import torch.distributed as dist

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
is_broken = "healthy" not in sys.argv


def steps():
    for step in itertools.count():
        if step == 3:
            print("READY", flush=True)
        yield step
