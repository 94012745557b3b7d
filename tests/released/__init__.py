"""What each release promised, in a folder named after its commit. These files are never made again.

surface.json    its public surface, from `surface.py`
states.json     the values that each frame's `state` could have
rank-side.zip   all that its `dbgext run` needs, from `git archive`
"""

import sys
import zipfile
from pathlib import Path

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))


def command_of(release, folder):
    """The `dbgext` command of a release, unpacked below a folder. It has only `run`."""
    with zipfile.ZipFile(release / "rank-side.zip") as archive:
        archive.extractall(folder / release.name)
    program = f"import sys; sys.path[0] = {str(folder / release.name)!r}; import dbgext.__main__"
    return [sys.executable, "-c", program]
