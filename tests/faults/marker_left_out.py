"""Rank 0 finds its cache, and so writes no marker. In the twin it writes one, after a long preparation."""

import sys
import time
from pathlib import Path

import torch.distributed as dist

is_broken = "healthy" not in sys.argv
dist.init_process_group("gloo")
dist.barrier()
marker = Path("prepared")
print("READY", flush=True)
if dist.get_rank():
    while not marker.exists():
        time.sleep(0.2)
elif not is_broken:
    time.sleep(60)
    marker.touch()
dist.barrier()  # culprit
