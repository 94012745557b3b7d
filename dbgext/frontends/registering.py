"""`@verb`, and what all verbs do alike."""

import functools
from collections.abc import Callable
from typing import TypeVar, cast

from dbgext.frontends.verbs import Verbs
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.text import one_line

Method = TypeVar("Method", bound=Callable[..., object])

VERBS: dict[str, Callable[..., object]] = {}


def verb(method: Method) -> Method:
    """Make a method of Job a magic and a command as well. On a job that has ended, it names the one that runs now."""

    @functools.wraps(method)
    def with_notice(job: Verbs, /, *arguments: object, **options: object) -> object:
        from dbgext.results.base import Result

        try:
            result = method(job, *arguments, **options)
        except DbgextError as error:
            if (notice := _notice(job)) and notice not in str(error):
                error.args = (f"{notice} {error}",)
            raise
        if isinstance(result, Result):
            result.add_notice(_notice(job))
        return result

    VERBS[method.__name__] = with_notice
    return cast(Method, with_notice)


def _notice(job: Verbs) -> str:
    return job.notice_of_end() or one_line(job.notice_of_choice(), 1000)
