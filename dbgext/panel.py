"""The entry point that the JupyterLab extension calls in a kernel, before it opens a comm or inserts a cell."""

from dbgext.frontends import panel
from dbgext.job import Job


def register() -> None:
    panel.register(Job)
