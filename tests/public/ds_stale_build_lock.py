"""As in DeepSpeed's op builder: a killed run left its build lock behind, and every rank waits for it to go."""
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.file_baton import FileBaton


def load_op(name):
    baton = FileBaton(f"extensions/{name}/lock")
    if baton.try_acquire():
        Path(f"extensions/{name}/op.so").touch()
        baton.release()
    else:
        baton.wait()  # bug


dist.init_process_group("gloo")
Path("extensions/adam").mkdir(parents=True, exist_ok=True)
Path("extensions/adam/lock").touch()  # What the killed run left.
dist.broadcast(torch.ones(64), src=0)
print("READY", flush=True)
load_op("adam")
for step in range(100000):
    dist.all_reduce(torch.ones(64))
