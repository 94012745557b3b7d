"""Recordings of jobs that have ended: the files that each left in the registry, by their paths in its folder."""

import gzip
import json
import lzma

import dbgext
from dbgext.protocol import procfs
from dbgext.protocol.registry import Registry
from dbgext.protocol.secret import state_folder
from tests.recordings import path_of

JOB = "job0"
_HERE = "<this pid namespace>"


def as_text(registry, name):
    folder, files = Registry(registry).folder_of(name), {}
    for path in [*folder.glob("*.jsonl"), *folder.glob("boxes/*/*.gz")]:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        place = "node.jsonl" if path.suffix == ".jsonl" else f"boxes/node/{path.name}"
        files[place] = [json.loads(line) for line in content.decode().splitlines() if line]
    for note in files["node.jsonl"]:
        note |= {"job": JOB, "pid_namespace": _HERE, "net_namespace": "", "start_ticks": -1}
    return json.dumps(files)


def load(name):
    """The notes of the registry, and the boxes by rank, to be changed and then given to `lay_out`."""
    files = json.loads(lzma.decompress(path_of(name).read_bytes()))
    notes = files.pop("node.jsonl")
    return notes, {int(place.split("/")[-1].split("-")[0]): (place, box) for place, (box,) in files.items()}


def lay_out(notes, boxes, name=JOB, is_here=True):
    """Into the present DBGEXT_DIR. A job that is not here ran on a host that cannot be reached."""
    folder = Registry(state_folder()).folder_of(name)
    (folder / "boxes/node").mkdir(parents=True)
    where = {"pid_namespace": procfs.namespace("pid")} if is_here else {"pid_namespace": "far", "net_namespace": "far"}
    lines = [json.dumps(note | where | {"job": name, "addresses": []}) for note in notes]
    (folder / "node.jsonl").write_text("\n".join(lines))
    for place, box in boxes.values():
        (folder / place).write_bytes(gzip.compress(json.dumps(box).encode()))
    return dbgext.connect(name)


def left_by(recording, **options):
    return lay_out(*load(recording), **options)
