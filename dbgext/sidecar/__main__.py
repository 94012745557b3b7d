"""Started by the agent as `python -I -S __main__.py DESCRIPTOR`."""

import os
import sys

if __name__ == "__main__":
    if os.fork():
        os._exit(0)
    # Last, so that nothing installed beside dbgext can shadow the standard library.
    sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))))
    os.chdir("/")
    from dbgext.sidecar.main import main

    main(int(sys.argv[1]))
    os._exit(0)
