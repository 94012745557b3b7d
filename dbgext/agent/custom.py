"""The user's own handlers: from `@dbgext.handler`, and from packages' `dbgext.handlers` entry points."""

from collections.abc import Callable
from typing import Any

registered: dict[str, Callable[..., object]] = {}


def call(params: dict[str, Any]) -> dict[str, Any]:
    from importlib import metadata

    from dbgext.agent import values
    from dbgext.protocol.errors import DbgextError

    name = params["name"]
    installed = (
        {} if name in registered else {point.name: point for point in metadata.entry_points(group="dbgext.handlers")}
    )
    if name not in registered and name not in installed:
        known = ", ".join(sorted({*registered, *installed})) or "none"
        raise DbgextError(f"it has no handler {name!r}. The job's own: {known}")
    try:
        function = registered.get(name) or installed[name].load()
        return {"value": values.to_json(function(**params["arguments"]), read_device=False)}
    except BaseException as error:
        return {"error": values.describe_error(error)}
