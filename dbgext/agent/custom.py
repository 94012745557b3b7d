"""The user's own handlers: from `@dbgext.handler`, and from packages' `dbgext.handlers` entry points."""

from collections.abc import Callable

from dbgext.agent import registered, values
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.messages.channel import HandlerNames
from dbgext.protocol.messages.code import CallParams, ValueReply
from dbgext.protocol.messages.common import Params


def names(_params: Params) -> HandlerNames:
    return {"names": sorted({*registered.handlers, *_installed()})}


def call(params: CallParams) -> ValueReply:
    name = params["name"]
    if name not in registered.handlers and name not in _installed():
        known = ", ".join(names(params)["names"]) or "none"
        raise DbgextError(f"it has no handler {name!r}. The job's own: {known}")
    try:
        function = registered.handlers.get(name) or _installed()[name]()
        return {"value": values.to_json(function(**params["arguments"]), read_device=False)}
    except BaseException as error:
        return {"error": values.describe_error(error)}


def _installed() -> dict[str, Callable[[], Callable[..., object]]]:
    from importlib import metadata  # As the job itself would, whose packages these are. torch has done so already.

    return {point.name: point.load for point in metadata.entry_points(group="dbgext.handlers")}
