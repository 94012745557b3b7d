"""The messages that take one line. Each is declared once: the cue that finds it, its pattern, and what it tells."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from dbgext.tables.logs.events import Event, Quote

Found: TypeAlias = re.Match[str]
Meaning: TypeAlias = Callable[[Quote, Found], Event | list[Event]]


class Form(NamedTuple):
    pattern: re.Pattern[str]
    meaning: Meaning
    is_hint: bool  # It describes the job, and tells nothing new after its first few times.
    is_sign: bool  # Only a distributed job, or its machine, prints it.


@dataclass
class Forms:
    by_cue: dict[str, list[Form]] = field(default_factory=dict)

    def reads(
        self, *cues: str, pattern: str = "", is_hint: bool = False, is_sign: bool = True
    ) -> Callable[[Meaning], Meaning]:
        def declare(meaning: Meaning) -> Meaning:
            for cue in cues:
                self.by_cue.setdefault(cue, []).append(Form(re.compile(pattern), meaning, is_hint, is_sign))
            return meaning

        return declare
