"""The life of a rank's agent: becoming a rank, forks, and the end."""

import atexit
import contextlib
import functools
import os
from dataclasses import asdict
from pathlib import Path

from dbgext.agent import consoles, forwarding, handlers, last_words, pauses, rank, settings, threads
from dbgext.agent.identity import Identity
from dbgext.agent.link import Link
from dbgext.agent.notices import warn_once
from dbgext.protocol import channel, procfs, secret
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.messages.channel import SidecarSetup

_READY_WAIT_S = 10.0

_has_failed = False


def become_rank(number: int, world_size: int, rendezvous: str = "", confirmed: bool = False) -> None:
    """Start the agent, or correct its claim. Once torch has confirmed the claim, wait until the sidecar listens."""
    global _has_failed
    if _has_failed or (confirmed and not rank.current and settings.is_helper_of_a_rank(world_size)):
        return
    try:
        rank.current = rank.current or _start(number, world_size, rendezvous)
        process, link = rank.current.process, rank.current.link
        if confirmed and (process.rank, process.world_size, process.confirmed) != (number, world_size, True):
            process.rank, process.world_size, process.confirmed = number, world_size, True
            process.master = Identity.of_this_process(number, world_size, rendezvous).master()
            link.tell(channel.CLAIM.encode({"rank": number, "world_size": world_size, "master": process.master}))
        if confirmed and not link.ready.wait(_READY_WAIT_S):
            link.ready.set()
    except Exception as error:
        _has_failed = True
        warn_once(error)


def _start(number: int, world_size: int, rendezvous: str) -> rank.Rank:
    _make_up_for_the_launcher()
    identity = Identity.of_this_process(number, world_size, rendezvous)
    process, options = identity.process(settings.get(settings.NAME)), identity.sidecar_options()

    def setup() -> SidecarSetup:
        image = procfs.image(process.pid)
        return {**options, "process": asdict(process), "image": image, "attached": False, "handed": {}}

    os.environ[settings.OWNER] = settings.owner_mark()
    settings.note_group_size(None)
    link = Link(setup, handlers.find)
    _hook_process()
    return rank.Rank(process, link)


def _make_up_for_the_launcher() -> None:
    """A rank that has not been given all that `dbgext run` was must not allow more than the user has."""
    if forwarding.are_options_lost():
        _become_read_only("The options of `dbgext run` did not reach it", "Pass PYTHONPATH on whole")
    elif (copy := settings.get(settings.TOKEN_COPY)) and not secret.token_from_environment():
        try:
            os.environ[secret.TOKEN] = os.fsdecode(secret.read_key(Path(copy)))
        except (OSError, DbgextError):
            _become_read_only(
                f"{secret.TOKEN} did not reach it, and it cannot use the copy {copy}",
                "It answers to this host's key file instead. Set the token on each host, or share DBGEXT_DIR",
            )


def _become_read_only(why: str, advice: str) -> None:
    settings.given[settings.READ_ONLY] = "1"
    settings.given[settings.POST_MORTEM] = "0"  # No console could come.
    warn_once(f"{why}, so it is read-only. {advice}.")


@functools.cache
def _hook_process() -> None:
    os.register_at_fork(after_in_child=_after_fork)
    atexit.register(_at_exit)
    pauses.watch_breakpoints_and_crashes()
    pauses.before_report.append(handlers.tell_last_steps)
    if settings.keeps_black_box():
        last_words.watch_exit_calls()


def _after_fork() -> None:
    threads.forget_in_child()
    last_words.forget_in_child()
    if rank.current:
        rank.current.link.abandon()
        rank.current = None


def _at_exit() -> None:
    if rank.current:
        if console := consoles.current():  # Or it would trace the interpreter's end.
            console.close("Its program has ended, and with it the console.")
        pauses.report_last_exception()
        with contextlib.suppress(Exception):
            handlers.tell_steps()
            if last_words.exit_call:
                rank.current.link.tell(channel.EXIT_CALL.encode(last_words.exit_call))
            details, blob = handlers.farewell()
            rank.current.link.tell(channel.FAREWELL.encode(details, blob), wait=1.0)
        rank.current.link.stop_serving()
