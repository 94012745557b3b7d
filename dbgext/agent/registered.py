"""What `@dbgext.handler` has marked. The job loads this by itself, so it imports nothing."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

handlers: "dict[str, Callable[..., object]]" = {}
