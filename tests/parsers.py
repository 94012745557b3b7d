"""Each parser as a function of bytes that may refuse them and must not crash, with a valid input to start from.

test_parsers.py runs them on seeded changes of that input, and fuzz.py under atheris.
"""

import contextlib
import functools
import gzip
import io
import json
import os
import tarfile
import tempfile
import zipfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import dbgext
from dbgext import DbgextError
from dbgext.analysis.hangs.assessment import Assessment
from dbgext.analysis.verdict import Evidence, judge
from dbgext.gathering.logs import judge_logs
from dbgext.job import Job
from dbgext.protocol.addresses import expand_hosts
from dbgext.protocol.failures import Code, Failure
from dbgext.protocol.handlers import LOOK
from dbgext.protocol.messages.peers import Kinds
from dbgext.protocol.ranksets import format_ranks, parse_ranks
from dbgext.protocol.replies import Answer, Replies
from dbgext.protocol.wire import WireError, parse_head
from dbgext.results.verdict import Verdict
from dbgext.sources import stack_text
from dbgext.sources.checking import check_kinds, checked
from dbgext.sources.dump_files import try_to_read
from dbgext.sources.dumps import DumpSource
from dbgext.sources.snapshot_file import SnapshotFile
from dbgext.tables.reading import read_look
from tests import log_texts
from tests.harness import TESTS
from tests.mesh.layout import Layout
from tests.mesh.model import MeshJob
from tests.offline import OfflineSource, replies_of
from tests.recordings import remains
from tests.simulation import Call, Run, in_step
from tests.test_traces import trace

_GROUPS = [[0, 1, 2], [0, 1]]
_STEPS = [
    (Call(0, "all_reduce"), None),
    (Call(1, "send", peer=1), 0),
    (Call(1, "gather"), None),
    (Call(0, "barrier"), None),
]
_PROGRAMS = in_step(_GROUPS, _STEPS)
_PROGRAMS[2].pop()
DUMPS = Run(_GROUPS, _PROGRAMS).dumps(ahead=1)
_NOTES, _BOXES = remains.load("ended/timeout_after_absence")


def http(data):
    with contextlib.suppress(WireError):
        head = parse_head(data)
        assert head is None or head.body_start <= len(data)


def rank_sets(data):
    with contextlib.suppress(DbgextError):
        if len(ranks := parse_ranks(data.decode(errors="replace"))) < 10_000:
            assert parse_ranks(format_ranks(ranks)) == ranks


def host_lists(data):
    with contextlib.suppress(DbgextError):
        assert all(host and "[" not in host for host in expand_hosts(data.decode(errors="replace")))


def stack_texts(data):
    for parse in (stack_text.from_faulthandler, stack_text.from_py_spy):
        assert all(thread["frames"] for thread in parse(data.decode(errors="replace")))


class _InThisProcess:
    """Dumps without the worker processes, where a fuzzer could see no coverage."""

    name, is_live = "dumps", False

    def __init__(self, paths):
        self._paths = paths

    def ask(self, query, *_):
        replies = Replies(world_size=len(self._paths))
        for rank, path in enumerate(self._paths):
            if isinstance(dump := try_to_read(path, query.params.get("last"), False, lambda _: None), str):
                replies.failures[rank] = Failure(Code.UNREADABLE, dump)
            else:
                body = {"communication": {"recorders": [dump]}, "status": {"state": "dumped", "path": str(path)}}
                replies.answers.append(Answer(rank, "", None, body))
        return replies


def dumps(data):
    """One rank's JSON dump beside its peers' sound ones, through to the text of each verb."""
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(DbgextError):
        paths = [Path(folder, f"rank_{rank}") for rank in DUMPS]
        for rank, path in enumerate(paths):
            path.write_bytes(json.dumps(DUMPS[rank]).encode() if rank else data.lstrip(b"\x80"))
        job = Job(_InThisProcess(paths), 10)
        for result in (job.heatmap(), job.collectives()):
            assert str(result)
            result.to_json()


def traces(data):
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(DbgextError):
        Path(folder, "a.json").write_bytes(data)
        Path(folder, "b.json").write_bytes(trace(1, steps=3))
        profile = Job(DumpSource(folder), 10).profile(output=Path(folder, "merged"))
        assert str(profile)
        profile.to_json()


def logs(data):
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(DbgextError):
        (path := Path(folder, "job.log")).write_bytes(data)
        verdict = Verdict(judge_logs([path]).judgement, {})
        assert verdict.summary.startswith(verdict.state.upper())
        assert str(verdict)
        verdict.to_json()


def stack_reports(data):
    logs(data)


def ras_reports(data):
    logs(data)


def snapshots(data):
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(DbgextError):
        (path := Path(folder, "snapshot.zip")).write_bytes(data)
        snapshot = SnapshotFile(str(path))
        for name in snapshot.manifest.parts:
            with contextlib.suppress(DbgextError):
                snapshot.read(name, object)


def zips(data, name="job.zip"):
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(DbgextError):
        (path := Path(folder, name)).write_bytes(data)
        assert str(dbgext.connect(path).diagnose())


def tars(data):
    zips(data, "job.tar")


def _archives():
    """Stored, so that a change of one byte is a change of one field."""
    as_zip, as_tar, log = io.BytesIO(), io.BytesIO(), (TESTS / "logs/raises.log").read_bytes()[:2000]
    with zipfile.ZipFile(as_zip, "w") as zipped, tarfile.open(fileobj=as_tar, mode="w") as tarred:
        for name in ("run/a.log", "run/node1/b.out"):
            zipped.writestr(zipfile.ZipInfo(name), log)
            member = tarfile.TarInfo(name)
            member.size = len(log)
            tarred.addfile(member, io.BytesIO(log))
    return {zips: as_zip.getvalue(), tars: as_tar.getvalue()}


def black_boxes(data):
    """One rank's box beside its peers' sound ones."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, DBGEXT_DIR=folder):
        job = remains.lay_out(_NOTES, _BOXES)
        Path(folder, "jobs", remains.JOB, _BOXES[0][0]).write_bytes(gzip.compress(data, 1))
        for verb in (job.diagnose, job.stacks, job.history):
            with contextlib.suppress(DbgextError):
                assert str(verb())


@functools.cache
def _surveyed():
    model = MeshJob(Layout(tp=4, ep=2, blocks=10, pp=4), silent_share=0)
    return OfflineSource(model.size, functools.partial(replies_of, model)).ask(LOOK({"last": 8}), None, 10)


def kinds(data):
    """What a snapshot of a large job says of the ranks that gave no detail."""
    replies = _surveyed()
    try:
        check_kinds(likeness := checked(json.loads(data), Kinds), replies.world_size, replies.answers)
    except (ValueError, RecursionError):
        return
    assessment = Assessment(read_look(replace(replies, likeness=likeness), is_live=True, may_fold=True))
    assert str(Verdict(judge(Evidence(assessment, assessment.look)), {}))


SAMPLES = {
    http: b"POST /handler/ping HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\n{}",
    rank_sets: b"0-3,7, 12 - 40",
    host_lists: b"gpu[01-03,7].x,r[1-2]n[1-2],fd00::1",
    stack_texts: b'Thread 0x1f:\n  File "a.py", line 3 in b\nThread 7 (gil): "a"\n    f (a.py:1)\n',
    dumps: json.dumps(DUMPS[0]).encode(),
    traces: trace(0, steps=3),
    logs: log_texts.OF_EVERY_KIND.encode(),
    stack_reports: (log_texts.PY_SPY + log_texts.DEBUG_SERVER).encode(),
    ras_reports: log_texts.RAS.encode(),
    snapshots: (TESTS / "snapshots/version-1.zip").read_bytes(),
    **_archives(),
    black_boxes: json.dumps(_BOXES[0][1]).encode(),
    kinds: json.dumps(_surveyed().likeness).encode(),
}
