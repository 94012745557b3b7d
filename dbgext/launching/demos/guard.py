"""Run a command until stdin speaks or closes. A killed kernel closes it too, so no demo outlives its notebook.

Another process than the owner ends it by making the file `stop` in the working folder.
"""

import os
import select
import subprocess
import sys

with subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL) as job:
    while job.poll() is None:
        is_told = select.select([sys.stdin], [], [], 0.2)[0]
        if is_told:
            os.read(0, 1)
        if is_told or os.path.exists("stop"):
            job.terminate()
            break
