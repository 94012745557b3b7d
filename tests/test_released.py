"""The two promises: a program written against a release keeps working, and what it stored still opens."""

import json
import zipfile

import pytest

import dbgext
from dbgext.protocol.registry import Registry
from tests.harness import line_of
from tests.released import RELEASES, command_of, surface

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def broken(then, now, path=""):
    """What a program could use then, and cannot now. Additions break nothing."""
    if path.endswith("/parameters"):
        return [] if takes_the_same_calls(then, now) else [f"{path}: {then} became {now}"]
    if isinstance(then, dict):
        gone = [f"{path}/{key} is gone" for key in then if key not in now]
        return gone + [each for key in then if key in now for each in broken(then[key], now[key], f"{path}/{key}")]
    if isinstance(then, list):
        return [f"{path}/{item} is gone" for item in then if item not in now]
    return [] if then == now else [f"{path}: {then} became {now}"]


def takes_the_same_calls(then, now):
    positional = [each for each in then if not each.startswith("*")]
    are_optional = all("=" in each or each.startswith(("**", "...")) for each in now if each not in then)
    return now[: len(positional)] == positional and set(then) <= set(now) and are_optional


def pinned(release, part):
    return json.loads((release / "surface.json").read_text())[part]


@pytest.mark.parametrize(
    ("now", "breaks"),
    [
        ({"f": {"parameters": ["a", "b=1", "new=2", "*c=3"]}, "columns": ["new", "x"], "new": {}}, False),
        ({"f": {"parameters": ["a", "new=2", "b=1", "*c=3"]}, "columns": ["x"]}, True),
        ({"f": {"parameters": ["a", "b=2", "*c=3"]}, "columns": ["x"]}, True),
        ({"f": {"parameters": ["a", "b=1", "*c=3", "*needed"]}, "columns": ["x"]}, True),
        ({"f": {"parameters": ["a", "b=1", "*c=3"]}, "columns": ["y"]}, True),
        ({"columns": ["x"]}, True),
    ],
)
def test_what_counts_as_a_break(now, breaks):
    assert bool(broken({"f": {"parameters": ["a", "b=1", "*c=3"]}, "columns": ["x"]}, now)) == breaks


@each_release
def test_names_arguments_flags_magics_and_results(release):
    assert broken(pinned(release, "without a job"), surface.without_a_job()) == []


@each_release
def test_routes_consoles_and_the_results_of_a_live_job(release, jobs):
    assert broken(pinned(release, "with a job"), surface.with_a_job(jobs)) == []


@each_release
def test_ranks_that_still_run_a_release_serve_every_verb(release, jobs):
    jobs.dbgext = command_of(release, jobs.folder)
    assert broken(pinned(release, "with a job"), surface.with_a_job(jobs)) == []


@each_release
def test_a_hang_in_ranks_that_still_run_a_release(release, jobs, monkeypatch):
    source = """
    dist.init_process_group("gloo")
    print("READY", sys.modules["dbgext"].__file__, flush=True)
    if dist.get_rank() == 1:
        time.sleep(3600)  # culprit
    dist.barrier()
    """
    jobs.dbgext = command_of(release, jobs.folder)
    running = jobs.start(source, 3).wait_for_log(f"READY {jobs.folder / release.name}", 3)
    expected = "absent", [1], [line_of(running.script, "# culprit")]
    verdicts = [running.wait_until_hung()]
    port = Registry(jobs.registry).processes(running.name)[0].port
    verdicts.append(dbgext.connect(via=f"127.0.0.1:{port}").diagnose())
    monkeypatch.setenv("DBGEXT_DIRECT_RANKS", "0")
    verdicts.append(running.connect().diagnose())
    for verdict in verdicts:
        assert (verdict.cause, verdict.culprits, [place["line"] for place in verdict.where]) == expected


def test_a_snapshot_of_version_1_opens_whole():
    job = dbgext.connect(surface.SNAPSHOT)
    with zipfile.ZipFile(surface.SNAPSHOT) as archive:
        stacks, collectives, env = (
            [answer[3] for answer in json.loads(archive.read(f"replies/{part}.json"))["answers"]]
            for part in ("stacks", "raw", "env")
        )
    frames = [frame for body in stacks for thread in body["stacks"]["threads"] for frame in thread["frames"]]
    assert job.stacks(all_threads=True).df["line"].tolist() == [frame["line"] for frame in frames]
    entries = [entry for body in collectives for each in body["communication"]["recorders"] for entry in each["raw"]]
    assert job.collectives(raw=True).df.shape == (len(entries), 1 + len(entries[0]))
    assert len(job.env().df) == sum(len(body["env"]) for body in env)
