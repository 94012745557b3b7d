"""Like torchrun for one host, but it imports torch once and forks: real ranks in a quarter of the time."""

import gc
import os
import runpy
import sys

from ports import reserve_port

count, script, *arguments = sys.argv[1:]
gc.disable()
__import__("torch.distributed")
if os.environ.get("PRELOAD"):
    __import__(os.environ["PRELOAD"])
gc.freeze()  # Otherwise each rank copies torch's pages as its collector walks them.
gc.enable()
holder = reserve_port()
port = holder.getsockname()[1]
for rank in range(int(count)):
    if os.fork() == 0:
        holder.close()
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=count)
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        sys.argv, sys.path[0] = [script, *arguments], os.path.dirname(script)
        runpy.run_path(script, run_name="__main__")
        sys.exit()
sys.exit(max(abs(os.waitstatus_to_exitcode(os.wait()[1])) for _ in range(int(count))))
