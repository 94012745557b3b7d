import contextlib
import gc
import io
import os
import signal
import socket

import pytest
from hypothesis import settings
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from tests.harness import jobs_in

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure():
    # A shell's background jobs ignore SIGINT, and every process that a test starts would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "jobs" in item.fixturenames or item.get_closest_marker("torch") or item.get_closest_marker("browser"):
            item.add_marker("live")
    gc.freeze()  # Else each full collection walks all that the imports made.


@pytest.fixture(scope="session", autouse=True)
def _away_from_the_users_own_state(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for variable in [name for name in os.environ if name.startswith("DBGEXT_")]:
            patch.delenv(variable)
        patch.setenv("DBGEXT_DIR", str(tmp_path_factory.mktemp("registry")))
        patch.setenv("IPYTHONDIR", str(tmp_path_factory.mktemp("ipython")))
        yield


@pytest.fixture
def jobs(tmp_path):
    with jobs_in(tmp_path) as started:
        yield started


@pytest.fixture
def no_names(monkeypatch):
    """No look-up leaves the machine."""

    def fail(*_, **__):
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", fail)


class Shell:
    """A real IPython shell with the extension loaded."""

    def __init__(self):
        self.ipython = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
        self.ipython.run_line_magic(
            "reload_ext" if "dbgext" in self.ipython.extension_manager.loaded else "load_ext", "dbgext"
        )

    def value(self, magic):
        self.ipython.run_cell(f"result = {magic}").raise_error()
        return self.ipython.user_ns["result"]

    def printed(self, cell):
        output = io.StringIO()
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            self.ipython.run_cell(cell)
        return output.getvalue()


@pytest.fixture
def shell():
    return Shell()
