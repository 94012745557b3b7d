"""Run a command until stdin speaks or closes. A killed kernel closes it too, so no demo outlives its notebook."""

import os
import select
import subprocess
import sys

with subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL) as job:
    while job.poll() is None:
        if select.select([sys.stdin], [], [], 0.2)[0]:
            os.read(0, 1)
            job.terminate()
            break
