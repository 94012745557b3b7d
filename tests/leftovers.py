"""What a job of four ranks leaves, as the contents of files by their names."""

import io
import json
import pickle
import tarfile
import time
import zipfile

import dbgext
from tests.harness import TESTS
from tests.simulation import Call, Run, in_step

WORLD = [0, 1, 2, 3]
SNAPSHOT = TESTS / "snapshots/version-1.zip"  # Of a live job of four ranks, in which rank 2 makes another call.
SAVED_AT = 1_798_184_891
DUMPED_AT = 1_760_000_000
DAY = 24 * 3600
HARMLESS = "[rank0]: step 10, loss 0.3\n[rank0]: NCCL WARN nothing serious\n"
TIME_LIMIT = "slurmstepd: error: *** JOB 77 ON node1 CANCELLED AT 2025-10-09T10:00:00 DUE TO TIME LIMIT ***\n"


def dumps(absent=2, lost=(), name="nccl_trace_rank_{}", world=WORLD, at=DUMPED_AT):
    programs = in_step([world], [(Call(0, "all_reduce"), None)] * 6)
    if absent is not None:
        del programs[absent][4:]
    written = Run([world], programs).dumps()
    for entry in (entry for dump in written.values() for entry in dump["entries"]):
        entry["time_created_ns"] += (at - DUMPED_AT) * 10**9
    return {name.format(rank): pickle.dumps(dump) for rank, dump in written.items() if rank not in lost}


def stamp(at):
    return time.strftime("%m%d %H:%M:%S", time.localtime(at))


def raised(rank, at=DUMPED_AT):
    return (
        f"[rank{rank}]: Traceback (most recent call last):\n"
        f'[rank{rank}]:   File "/app/train.py", line 12, in step\n'
        f"[rank{rank}]:     label = labels[name]\n"
        f"[rank{rank}]: KeyError: 'bird'\n"
        f"E{stamp(at)}.358000 40 torch/distributed/elastic/multiprocessing/api.py:1002] "
        f"failed (exitcode: 1) local_rank: {rank} (pid: 4{rank}) of binary: python\n"
    )


def timed_out(*ranks, at=DUMPED_AT + 600):
    return "".join(
        f"[rank{rank}]:[E{stamp(at)}.140880395 ProcessGroupNCCL.cpp:741] [Rank {rank}] Watchdog caught collective "
        "operation timeout: WorkNCCL(SeqNum=5, OpType=ALLREDUCE, NumelIn=8, NumelOut=8, Timeout(ms)=600000) "
        f"ran for 60000{rank} milliseconds before timing out.\n"
        for rank in ranks
    )


def unzipped(top="", later=0, **manifest):
    """The snapshot's members, as if it had been saved so many seconds later."""
    with zipfile.ZipFile(SNAPSHOT) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    described = json.loads(members["manifest.json"]) | manifest
    for part in described["parts"].values():
        part["time"] += later
    return {f"{top}{name}": data for name, data in (members | {"manifest.json": json.dumps(described)}).items()}


def as_bytes(content):
    return content.encode() if isinstance(content, str) else content


def zipped(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def tarred(files, mode="w:gz", more=()):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode=mode) as archive:
        for entry in more:
            archive.addfile(entry)
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(as_bytes(data))
            archive.addfile(entry, io.BytesIO(as_bytes(data)))
    return content.getvalue()


def lay_out(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(as_bytes(content))
    return folder


def diagnosed(folder, files):
    return dbgext.connect(lay_out(folder, files)).diagnose()


def gist(verdict):
    return verdict.state, verdict.cause, verdict.culprits, verdict.suspects
