"""The errors that users see."""


class DbgextError(Exception):
    """A verb could not run. The message names the cause and the next step."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback."""
        return [f"dbgext: {self}"]


class RefusedError(DbgextError):
    """A rank will not serve a request."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
