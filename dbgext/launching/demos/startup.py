"""Rank 3 waits for a file that nobody writes, before it joins the others."""

import os
import time

import torch.distributed as dist


def wait_for_dataset(path: str) -> None:
    print("READY", flush=True)
    while not os.path.exists(path):
        time.sleep(0.5)


if os.environ["RANK"] == "3":
    wait_for_dataset("dataset/DONE")
dist.init_process_group("gloo")
dist.barrier()
dist.destroy_process_group()
