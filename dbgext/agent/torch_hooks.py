"""Following torch.distributed: a process becomes a rank as it initialises, and its groups are noted."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qs, urlsplit

from dbgext.agent import (
    backward,
    calls,
    groups,
    lifecycle,
    own_imports,
    patching,
    pauses,
    rank,
    settings,
    steps,
    store_calls,
    timeout_dumps,
    torch_api,
    torch_names,
)
from dbgext.agent.numerics import hooks as numerics
from dbgext.agent.patching import Arguments


def watch_distributed() -> None:
    if not torch_api.has_distributed():
        return
    patching.hide_from_compiler(own_imports.Finder.find_spec.__code__)
    patching.surround(torch_api.c10d(), "rendezvous", _around_rendezvous)
    # Every default group and new_group passes here, for members and others, whoever imported what by name.
    if torch_names.CREATIONS.is_on_or_warn():
        patching.surround(*torch_names.CREATE_GROUP.locate(), _around_creation)
    if found := torch_names.SET_DEFAULT_GROUP.find():
        patching.surround(*found, _around_change_of_default)
    pauses.watch_distributed_breakpoints()
    if claim := torch_api.default_claim():
        lifecycle.become_rank(*claim, confirmed=True)
        _watch_calls()
        _note_group_size(claim[1])
        for group in torch_api.groups().values():
            _watch_device_group(group, is_new=False)


def watch_steps() -> None:
    steps.watch()
    if settings.checks_numerics():
        numerics.watch()


@functools.cache
def _watch_calls() -> None:
    if torch_names.TRANSFERS.is_on_or_warn():
        calls.watch()
        store_calls.watch()
        calls.wrap("split_group", _splitting)


def _watch_device_group(group: Any, is_new: bool = True) -> None:
    with contextlib.suppress(Exception):  # Also for what torch returns to a rank that is no member.
        if torch_api.runs_on_device(group):
            backward.note_sites()
            if is_new:  # The hook numbers from 1.
                torch_api.record_if_nothing_does(group)


def _splitting(original: calls.Method) -> calls.Method:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        note_end = None
        with contextlib.suppress(Exception):
            note_end = groups.begin_split(self.group_name, torch_api.members(self), kwargs.get("timeout"))
        try:
            _watch_device_group(group := original(self, *args, **kwargs))
            return group
        finally:
            if note_end:
                note_end()

    return wrapper


def _around_rendezvous(call: Callable[[], object], arguments: Arguments) -> object:
    with contextlib.suppress(Exception):
        if (backend := torch_api.backend_being_initialised()) is not None:
            _begin_rendezvous(arguments, backend)
    return call()


def _begin_rendezvous(arguments: Arguments, backend: str) -> None:
    url = arguments["url"]
    query = {name: values[0] for name, values in parse_qs(urlsplit(url).query).items()}

    def given(name: str) -> int | None:
        if arguments.get(name, -1) >= 0:
            return int(arguments[name])
        return settings.number({**os.environ, **query}, name, name.upper())

    number, world_size = given("rank"), given("world_size")
    torch_api.switch_recorder_on()
    if torch_names.CREATE_GROUP.find():  # Only that hook sees the end.
        groups.begin_init(arguments.get("timeout"), backend)
    else:
        _watch_calls()
    if number is not None and world_size is not None:
        lifecycle.become_rank(number, world_size, "" if url.startswith("env:") else url.partition("?")[0], True)
        timeout_dumps.give_them_a_folder(backend)


def _around_creation(call: Callable[[], object], arguments: Arguments) -> object:
    note_end = None
    with contextlib.suppress(Exception):
        note_end = _begin_creation(arguments)
    try:
        made = call()
        if isinstance(made, tuple):
            _watch_device_group(made[0])
        return made
    finally:
        if note_end:
            note_end()


def _begin_creation(arguments: Arguments) -> Callable[[], None]:
    name, desc = str(arguments["group_name"]), arguments.get("group_desc") or ""
    backend, timeout = str(arguments["backend"]), arguments.get("timeout")
    members = arguments["global_ranks_in_group"]
    if members:
        is_split = backend != "gloo" and torch_api.splits_default_group()
        needs = range(torch_api.c10d().get_world_size()) if is_split else None
        note_end = groups.begin_creation(name, desc, members, timeout, needs)
    else:
        torch_api.switch_recorder_on()
        calls.forget_groups()
        note_end = groups.begin_default(timeout, backend)
        if arguments["group_rank"] >= 0 and backend != "fake":
            url = torch_api.store_url(arguments["store"])
            lifecycle.become_rank(arguments["group_rank"], arguments["group_size"], url, confirmed=True)
            timeout_dumps.give_them_a_folder(backend)
            _watch_calls()
    if arguments["group_rank"] is not None:
        groups.join(name, desc, members or range(arguments["group_size"]), backend)
    return note_end


def _around_change_of_default(call: Callable[[], object], arguments: Arguments) -> object:
    with contextlib.suppress(Exception):
        _note_group_size(arguments["pg"] and arguments["pg"].size())
    return call()


def _note_group_size(world_size: int | None) -> None:
    if rank.current:
        settings.note_group_size(world_size)
