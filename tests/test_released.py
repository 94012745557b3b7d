"""The two promises: a program written against a release keeps working, and what it stored still opens."""

import json
import sys
import zipfile

import pytest

import dbgext
from dbgext.protocol.consoles import LEASE_S
from dbgext.protocol.process import Process
from dbgext.protocol.registry import Registry
from tests.harness import line_of, wait_for
from tests.released import RELEASES, command_of, surface
from tests.scenario import Scenario
from tests.simulation import Call, Run, write
from tests.test_run import ONE_RANK, start_sleeper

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
    now = [name if (name := each.partition("=")[0]) in then else each for each in now]  # It may gain a default.
    positional = [each for each in then if not each.startswith("*")]
    are_optional = all("=" in each or each.startswith(("**", "...")) for each in now if each not in then)
    return now[: len(positional)] == positional and set(then) <= set(now) and are_optional


def pinned(release, part):
    return json.loads((release / "surface.json").read_text())[part]


@pytest.mark.parametrize(
    ("now", "breaks"),
    [
        ({"f": {"parameters": ["a", "b=1", "new=2", "*c=3"]}, "columns": ["new", "x"], "new": {}}, False),
        ({"f": {"parameters": ["a=0", "b=1", "*c=3"]}, "columns": ["x"]}, False),
        ({"f": {"parameters": ["a", "b", "*c=3"]}, "columns": ["x"]}, True),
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


@pytest.mark.torch
@each_release
def test_routes_consoles_and_the_results_of_a_live_job(release, jobs):
    assert broken(pinned(release, "with a job"), surface.with_a_job(jobs)) == []


@pytest.mark.torch
@each_release
def test_ranks_that_still_run_a_release_serve_every_verb(release, jobs):
    jobs.dbgext = command_of(release, jobs.folder)
    assert broken(pinned(release, "with a job"), surface.with_a_job(jobs)) == []


@pytest.mark.torch
@each_release
def test_a_hang_in_ranks_that_still_run_a_release(release, jobs, monkeypatch):
    source = """
    dist.init_process_group("gloo")
    print("READY " + sys.modules["dbgext"].__file__, flush=True)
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
    with pytest.raises(dbgext.DbgextError, match=r"ranks 0-1: they run an older dbgext.* --rank"):
        running.connect().console("0-1")
    with pytest.raises(dbgext.DbgextError, match="older"):
        running.connect().eval("1", fetch=True)
    monkeypatch.setenv("DBGEXT_DIRECT_RANKS", "0")
    verdicts.append(running.connect().diagnose())
    for verdict in verdicts:
        assert (verdict.cause, verdict.culprits, [place["line"] for place in verdict.where]) == expected


def states_of_frames(jobs):
    hung, slow = Scenario(ranks=9), Scenario(ranks=3)
    hung.all_reduce(times=300)
    hung.group("pair", 0, 1)
    hung.ranks(0, 1).issue("all_reduce")
    hung.rank(2).issue("barrier")
    hung.rank(3).is_at_breakpoint(line=1)
    hung.rank(4).holds_gil(line=1)
    hung.rank(5).is_stopped(line=1)
    hung.rank(6).is_exiting()
    hung.rank(7).exits()
    hung.rank(8).falls_silent()
    slow.keeps_stepping(every=0.2, late={1: 0.1})
    lost, unsure = Scenario(ranks=2), Scenario(ranks=2)
    unsure.rank(1).never_starts()
    asked = [scenario.after(seconds=10).job for scenario in (hung, slow, lost, unsure)]
    run = Run([[0, 1]], {0: [Call(0, "barrier")] * 4, 1: [Call(0, "barrier")] * 4})
    dumps = dbgext.connect(write(jobs.folder / "dumps", run.dumps() | {1: run.dumps(ring=1)[1]}))
    for name, ended in (("ended", {"time": 1.0, "status": 0, "exception": None}), ("unreachable", None)):
        Registry(jobs.registry).note(Process(name, "", "", "0", "far", 1, 0, 1, exit=ended))
    start_sleeper(jobs, "live")
    heatmaps = hung.job.heatmap(), hung.job.heatmap(group="pair"), dumps.heatmap()
    return {
        "ranks": {state for job in [*asked, dumps] for state in job.ranks().df["state"]},
        "heatmap": {state for heatmap in heatmaps for state in heatmap.df["state"]},
        "jobs": set(dbgext.jobs(ended=True).df["state"]),
        "diagnose": {job.diagnose().state for job in asked},
    }


@each_release
def test_each_value_of_state_still_occurs(release, jobs):
    assert broken(json.loads((release / "states.json").read_text()), states_of_frames(jobs)) == []


@pytest.mark.parametrize(("name", "culprits"), [("version-1-dumps", [1]), ("version-1-large", [133])])
def test_snapshots_of_other_sources_in_version_1(name, culprits):
    job = dbgext.connect(surface.SNAPSHOT.with_stem(name))
    with zipfile.ZipFile(surface.SNAPSHOT.with_stem(name)) as archive:
        summary = json.loads(archive.read("manifest.json"))["summary"]
    assert (job.diagnose().culprits, job.diagnose().summary) == (culprits, summary)
    assert job.ranks().failures == job.collectives().failures == job.heatmap().failures == {}


@each_release
def test_a_console_on_a_release_outlasts_a_held_gil_and_ends_when_it_is_taken_over(release, jobs):
    script = jobs.write("import ctypes, time\nprint('READY', flush=True)\nwhile True:\n    time.sleep(0.01)")
    command = [*command_of(release, jobs.folder), "run", "--name", "old", "--", sys.executable, script]
    running = jobs.spawn(command, env=ONE_RANK, name="old").wait_for_log("READY")
    wait_for(lambda: len(dbgext.jobs().df), "the rank to register")
    with running.connect().console(0) as first:
        assert first.run("p ctypes.PyDLL(None).sleep(2) + 41").endswith("41\n")
        with running.connect().console(0, take_over=True):
            wait_for(lambda: first.mode == "closed", "the first console to end", timeout=LEASE_S / 2)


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
