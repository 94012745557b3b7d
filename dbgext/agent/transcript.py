"""A console's output, bounded for each command and in all."""

MAX_COMMAND_OUTPUT = 100_000
_MAX_KEPT = 1_000_000


class Transcript:
    def __init__(self) -> None:
        self.end = 0  # The cursor: characters written so far.
        self._kept = ""
        self._room = MAX_COMMAND_OUTPUT

    def begin_command(self) -> None:
        self._room = MAX_COMMAND_OUTPUT

    def write(self, text: str) -> None:
        if self._room < 0:
            return
        if len(text) > self._room:
            text = f"{text[: self._room]}\n… [cut: a command shows {MAX_COMMAND_OUTPUT:,} characters]\n"
        self._room -= len(text)
        self.end += len(text)
        self._kept = (self._kept + text)[-_MAX_KEPT:]

    def since(self, cursor: int) -> str:
        return self._kept[-(self.end - cursor) :] if cursor < self.end else ""
