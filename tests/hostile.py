"""A hang in which all that dbgext shows is markup: function, file, group, store, source line, variable, host."""

import os
import socket

import torch.distributed as dist

TEXT = "<img src=x onerror=alert(1)>'\"><a href=//x>$\\TeX$ ``` \x1b]0;t\x07\u202e"
SOURCE = """
import torch

def hostile(text, group):
    if dist.get_rank() == 0:
        dist.broadcast(torch.ones(2), 0, group=group)  # <img src=x onerror=alert(2)></pre></script> ``` \x1b[2J
    dist.all_reduce(torch.ones(2), group=group)
"""

socket.gethostname = lambda: "<img src=x onerror=alert(3)>"
os.environ["NCCL_NOTE"] = f"{TEXT} {os.environ['RANK']}"
dist.init_process_group("gloo")
dist.distributed_c10d._get_default_store().set(TEXT, "<img src=x onerror=alert(4)>")
group = dist.new_group(group_desc=TEXT)
path = os.path.abspath(f"<img src=x onerror=alert(5)>\x1b[2J{dist.get_rank()}.py")
with open(path, "w") as file:
    file.write(SOURCE)
exec(compile(SOURCE, path, "exec"))
hostile = globals()["hostile"]
hostile.__code__ = hostile.__code__.replace(co_name=TEXT)
print("READY", flush=True)
hostile(TEXT, group)
