"""Each rank logs to a reader that has stopped reading. The twin's reader is only slow."""

import subprocess
import sys

import torch
import torch.distributed as dist

is_broken = "healthy" not in sys.argv
READER = f"import os, time\nwhile os.read(0, 4096): time.sleep({3600 if is_broken else 0.7})"

dist.init_process_group("gloo")
dist.all_reduce(torch.ones(8))
reader = subprocess.Popen([sys.executable, "-c", READER], stdin=subprocess.PIPE, text=True)
print("READY", flush=True)
for sample in range(10**9):
    line = f"sample {sample} is fine"
    print(line, file=reader.stdin, flush=True)
