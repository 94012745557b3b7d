"""`dbgext run` puts this folder on PYTHONPATH, so every Python process of the job starts here.

Old interpreters that the job happens to call run it too: keep the syntax plain.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_OPTIONS = "/dbgext-options/"  # The entry of PYTHONPATH that forwarding.py reads.


def _arm() -> None:
    # Not importlib.util: the job may have modules of the same names as those that it imports.
    from _frozen_importlib import module_from_spec
    from _frozen_importlib_external import spec_from_file_location

    # By path: the job's interpreter need not be the one that dbgext was installed for.
    package = os.path.dirname(os.path.dirname(_HERE))
    spec = spec_from_file_location("dbgext", os.path.join(package, "__init__.py"))
    if spec and spec.loader and "dbgext" not in sys.modules:
        sys.modules["dbgext"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)
    sys.modules["dbgext"].start()


def _run_the_users_own() -> None:
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE and not entry.startswith(_OPTIONS)]
try:
    _run_the_users_own()
finally:
    try:
        if sys.version_info >= (3, 10):  # noqa: UP036
            _arm()
    except Exception as error:
        sys.stderr.write("dbgext: not watching this process: " + repr(error) + "\n")
