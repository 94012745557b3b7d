"""The errors that users see. Every Python process of a job loads this, so it imports nothing."""


class DbgextError(Exception):
    """A verb could not run. The message names the cause and the next step."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback."""
        return [f"dbgext: {self}"]


class SeveralRunsError(DbgextError):
    """Files of two jobs or two attempts were given as one."""


class Interruption(KeyboardInterrupt):
    """Ctrl-C came before there was anything to show."""

    def __str__(self) -> str:
        return "Interrupted before it had its answer."

    def _render_traceback_(self) -> list[str]:
        return [f"dbgext: {self}"]
