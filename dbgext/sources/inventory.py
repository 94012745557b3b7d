"""From a path or glob to the job's files, by kind. Archives are unpacked on the way."""

import glob
import os
import re
import shutil
import tempfile
import weakref
from pathlib import Path

from dbgext.protocol.errors import DbgextError
from dbgext.protocol.failures import Code, Failure, Failures
from dbgext.protocol.registry import BOXES
from dbgext.sources.archives import Unpacker
from dbgext.sources.dump_names import pattern_of
from dbgext.sources.file_kinds import Kind, is_stray_name, kind_of_found, kind_of_named
from dbgext.sources.folders import files_in, is_passed_over
from dbgext.sources.snapshot_file import MANIFEST, REPLIES

STDIN = "-"
_DUMP_NAME = re.compile(r".*(trace_rank_|_dump_)#")
_ATTEMPT = re.compile(r"(?<![a-z])attempt[_-]?(\d{1,6})", re.IGNORECASE)
_OF_TORCHRUN = re.compile(r"/attempt_\d+/\d+/(std(out|err)\.log|error\.json)$")
_OF_A_JOB = (Kind.SNAPSHOT, Kind.DUMP, Kind.TRACE, Kind.STACKS, Kind.LOG)
_MOST_NESTED = 2  # An archive of one archive for each host.


class Inventory:
    """What archives held stays on disk for as long as this lives."""

    def __init__(self, target: str) -> None:
        self.target = target
        self.notes: list[str] = []  # What was chosen or left out, and how to choose otherwise.
        self.failures: Failures = {}
        self.is_stream = is_stream(target)
        self._kinds: dict[Path, Kind] = {}
        self._unpacked: dict[Path, Path] = {}  # For each temporary folder, its archive.
        self._unpacker = Unpacker(lambda name: not is_stray_name(name))
        self.close = weakref.finalize(self, _remove, self._unpacked)
        try:
            self._add_target()
            self._adopt_namesakes()
            self._keep_last_attempt()
        except BaseException:
            self.close()
            raise

    def __getitem__(self, kind: Kind) -> list[Path]:
        return [path for path, found in self._kinds.items() if found == kind]

    @property
    def _is_empty(self) -> bool:
        return not any(kind in _OF_A_JOB for kind in self._kinds.values())

    def shown(self, text: object) -> str:
        """With each unpacked file named by its place in its archive."""
        said = str(text)
        for folder, archive in reversed(self._unpacked.items()):
            said = said.replace(str(folder / archive.name), str(archive))
        return said

    def _add_target(self) -> None:
        path = Path(self.target)
        if self.is_stream:  # A look at its start would use that up.
            self._kinds[path] = Kind.LOG
        elif os.path.isdir(path):
            self._add_found([path.absolute()])
        elif not os.path.exists(path):
            self._add_glob()
        elif (kind := kind_of_named(path)) == Kind.ARCHIVE:
            self._add_archive(path.absolute())
        else:
            self._kinds[path.absolute()] = kind
        for _ in range(_MOST_NESTED):
            self._add_archives(self[Kind.REPACKED])
            if self._is_empty:  # Beside other files, an archive is a copy of them, or the job's code or data.
                self._add_archives(self[Kind.ARCHIVE])
        if unopened := self[Kind.ARCHIVE] + self[Kind.REPACKED]:
            others = f" and {len(unopened) - 1:,} more" * (len(unopened) > 1)
            self.notes.append(f"Not opened: {self.shown(unopened[0])}{others}. To read an archive, name it alone.")

    def _add_glob(self) -> None:
        matches = [Path(match) for match in sorted(glob.glob(self.target, recursive=True))]
        fixed = next((n for n, part in enumerate(Path(self.target).parts) if glob.has_magic(part)), 0)
        wanted = [path for path in matches if not any(map(is_passed_over, path.parts[fixed:]))]
        self._add_found([path.absolute() for path in wanted or matches])

    def _add_found(self, roots: list[Path]) -> None:
        for path in files_in(roots):
            self._kinds[path] = Kind.STRAY if _is_our_own_record(path) else kind_of_found(path)

    def _add_archives(self, paths: list[Path]) -> None:
        for path in paths:
            del self._kinds[path]
            try:
                self._add_archive(path)
            except DbgextError as error:
                self.failures[self.shown(path)] = Failure(Code.UNREADABLE, self.shown(error))

    def _add_archive(self, path: Path) -> None:
        folder = Path(tempfile.mkdtemp(prefix="dbgext-"))
        self._unpacked[folder] = path
        top = folder / path.name
        self._unpacker.unpack(path, top)
        # The folder that was packed counts as named, even if it is hidden, like .cache.
        while top.is_dir() and len(inside := list(top.iterdir())) == 1:
            top = inside[0]
        self._add_found([top])

    def _adopt_namesakes(self) -> None:
        """A file that is named like the dumps or traces is one, too damaged to be told by its content."""
        sound = [(path, kind) for kind in (Kind.TRACE, Kind.DUMP) for path in self[kind]]
        by_pattern = {pattern_of(path): kind for path, kind in sound}
        by_suffix = {(path.parent, path.suffix): kind for path, kind in sound if path.suffix}
        for path in self[Kind.UNKNOWN] + self[Kind.EMPTY]:
            kind = Kind.DUMP if _DUMP_NAME.fullmatch(pattern_of(path)) else by_pattern.get(pattern_of(path))
            if not kind and self._kinds[path] == Kind.EMPTY:  # Its writer was ended first.
                kind = by_suffix.get((path.parent, path.suffix))
            self._kinds[path] = kind if kind and path.suffix != ".txt" else Kind.STRAY

    def _keep_last_attempt(self) -> None:
        """The files of each restart are often kept in `attempt_N`. The log reader knows torchrun's own such folders."""
        names = {path: self.shown(path) for path, kind in self._kinds.items() if kind in _OF_A_JOB}
        start = len(os.path.commonpath(list(names.values()))) if names else 0
        marks = {path: mark for path, name in names.items() if (mark := _ATTEMPT.search(name, start))}
        last = max(marks.values(), key=lambda mark: int(mark[1]), default=None)
        earlier = [path for path, mark in marks.items() if last and int(mark[1]) < int(last[1])]
        if last and (dropped := [path for path in earlier if not _OF_TORCHRUN.search(path.as_posix())]):
            self._kinds |= dict.fromkeys(dropped, Kind.STRAY)
            self.notes.append(
                f"The files are of several attempts, and only the last is read: {last[0]}. "
                f"For another, give a folder or glob that holds only its files, like {marks[dropped[0]][0]}."
            )


def is_stream(target: str) -> bool:
    """Standard input or a pipe, which can be read only once."""
    return target == STDIN or (os.path.exists(target) and not os.path.isfile(target) and not os.path.isdir(target))


def _is_our_own_record(path: Path) -> bool:
    """A part of an unzipped snapshot, or a black box in the registry. Both hold recorders, and would pass for dumps."""
    above = path.parent.parent
    return above.name == BOXES or (f"{path.parent.name}/" == REPLIES and (above / MANIFEST).exists())


def _remove(unpacked: dict[Path, Path]) -> None:
    for folder in unpacked:
        shutil.rmtree(folder, ignore_errors=True)
