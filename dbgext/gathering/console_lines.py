"""What the client of a group must know of a line that is typed. The rest is left to pdb in the ranks."""

import re

QUITS = ("q", "quit", "exit")
_FOCUS = re.compile(r"focus(\s+\w[^=;]*)?")
_STATEMENT = re.compile(r"!|[\w.]+\s*=")
_REPEATED = re.compile(r"(n|next|s|step|r|return|unt|until|c|cont|continue|u|up|d|down|diverge)( \d+)?|pp? .*")
_LISTS = re.compile(r"(l|list)( [\d, .]+)?")


def is_focus_command(line: str) -> bool:
    return bool(_FOCUS.fullmatch(line.strip()))


def split_commands(text: str) -> list[str]:
    return [text] if "\n" in text.strip() or _STATEMENT.match(text.strip()) else text.split(";;")


def repetition_of(line: str) -> str:
    """What an empty line after it stands for. A statement, which may have effects, is not repeated."""
    if _LISTS.fullmatch(line):
        return "list"
    return line if _REPEATED.fullmatch(line) else ""
