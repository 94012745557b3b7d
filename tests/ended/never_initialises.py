"""Rank 2 blocks before init_process_group, until its peers time out."""
import datetime
import os
import queue

import torch.distributed as dist

if os.environ["RANK"] == "2":
    print("READY", flush=True)
    queue.Queue().get()  # culprit
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=10))
