"""The watcher, as a verb and under `dbgext run`."""

import json
import shlex
import signal
import subprocess
import sys

import psutil
import pytest

import dbgext
from dbgext.analysis.hangs.pace import FLOOR_S
from dbgext.gathering import pulse
from tests.harness import DBGEXT, TESTS, cli, line_of, need_program, wait_for

STALLING = TESTS / "stalling.py"
NOTE_HANG = "cat >> hangs.jsonl"


def hangs(jobs):
    path = jobs.folder / "hangs.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def companions(jobs):
    return [process for process in jobs.processes() if "dbgext.companion" in process.cmdline()]


@pytest.mark.torch
def test_each_stall_is_reported_once_and_the_job_ends_as_it_would(jobs):
    job = jobs.start(STALLING, options=["--watch", "--on-hang", f"{NOTE_HANG}; exit 3", "--output", "night"])
    job.wait_for_log("READY")
    (jobs.folder / "stall").touch()
    job.wait_for_log("The --on-hang command exited with status 3")
    (first,) = hangs(jobs)
    assert (first["job"], first["state"], first["culprits"]) == (job.name, "hung", [1])
    assert f"stalling.py:{line_of(STALLING, '# stalls here')}" in job.log
    assert dbgext.connect(first["snapshot"]).diagnose().culprits == [1]

    # Neither a debugger's visit nor more time makes it another stall.
    with job.connect().console(1) as pdb:
        assert "load_batch" in pdb.run("where")
    wait_for(lambda: job.connect().ranks().df["idle_s"].min() > 8, "the stall to last")
    assert "RECOVERED" not in job.log
    (jobs.folder / "stall").unlink()
    job.wait_for_log("RECOVERED")
    assert len(hangs(jobs)) == 1

    (jobs.folder / "stall").touch()
    wait_for(lambda: len(hangs(jobs)) == 2, lambda: job.log)
    (jobs.folder / "stall").rename(jobs.folder / "stop")
    assert job.finish() == 0
    jobs.wait_until_gone()
    assert job.log.count("HUNG") == 2
    assert sorted(map(str, (jobs.folder / "night").iterdir())) == [hang["snapshot"] for hang in hangs(jobs)]


@pytest.mark.torch
def test_the_verb_follows_a_job_to_its_end_and_spares_those_that_are_well(jobs):
    well = [
        jobs.start(TESTS / f"zoo/{name}.py", 3 if name == "straggler" else 2, options=["--watch"])
        for name in ("healthy_ddp", "healthy_long_phase", "straggler")
    ]
    job = jobs.start(STALLING)
    for each in (job, *well):
        each.wait_for_log("READY")
    watch = jobs.spawn([*DBGEXT, "watch", "--job", job.name, "--json", "--after", "2"]).wait_for_log("Watching")
    (jobs.folder / "stall").touch()
    watch.wait_for_log("Saved")
    (jobs.folder / "stall").unlink()
    watch.wait_for_log("RECOVERED")
    (jobs.folder / "stop").touch()
    assert watch.finish() == 0
    events = [row["event"] for row in json.loads(watch.log.splitlines()[-1])["rows"]]
    assert events == ["watching", "hung", "saved", "recovered", "ended"]
    assert len(companions(jobs)) == len(well)
    assert not [each.log for each in well if "dbgext" in each.log]
    assert len(list(jobs.folder.glob("*.zip"))) == 1


@pytest.mark.torch
def test_one_of_many_launches_watches_and_another_takes_over_from_a_frozen_one(jobs):
    shared = {"WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(jobs.port())}
    run = [*DBGEXT, "run", "--name", "spread", "--watch", "--on-hang", NOTE_HANG, "--", sys.executable, STALLING]
    launches = [jobs.spawn(run, env=shared | {"RANK": str(rank), "LAUNCH": str(rank)}) for rank in range(3)]
    launches[0].wait_for_log("READY")
    (jobs.folder / "stall").touch()
    wait_for(lambda: hangs(jobs), lambda: launches[0].log)
    (jobs.folder / "stall").unlink()
    launches[0].wait_for_log("RECOVERED")
    assert ["HUNG" in launch.log for launch in launches] == [True, False, False]

    frozen = [process for process in jobs.processes() if process.environ()["LAUNCH"] == "0"]
    try:
        for process in frozen:  # The rank, its sidecar and its watcher: as if the host hung.
            process.send_signal(signal.SIGSTOP)
        launches[1].wait_for_log("HUNG")
        wait_for(lambda: len(hangs(jobs)) == 2, lambda: launches[1].log)
    finally:
        jobs.kill(with_sidecars=True)
    assert "HUNG" not in launches[2].log
    assert [hang["culprits"] for hang in hangs(jobs)] == [[2], [0]]
    assert dbgext.connect(hangs(jobs)[1]["snapshot"]).diagnose().cause == "unreachable"


@pytest.mark.parametrize(("recovers", "seen_early"), [(True, False), (False, False), (True, True)])
@pytest.mark.torch
def test_a_host_that_freezes_is_a_new_stall_only_if_the_job_moved_before(recovers, seen_early, jobs, monkeypatch):
    job = jobs.start(STALLING).wait_for_log("READY").connect()
    monitor = job.monitor(1.0, patience=1.0, routine=0.0)
    (jobs.folder / "stall").touch()
    # A rank is a stall's witness only once its sidecar has seen it stand this long.
    wait_for(lambda: job.ranks().df["idle_s"].min() > FLOOR_S, "both ranks to stand")
    with monkeypatch.context() as patch:
        if seen_early:  # The real window is under a second wide, and cannot be hit at will.
            patch.setattr(pulse, "_beat", lambda answer, read=pulse._beat: read(answer)._replace(idle=FLOOR_S / 2))
        first = wait_for(lambda: monitor.poll() and monitor.stall, lambda: monitor.summary)
    if seen_early:
        monitor.poll()
    if recovers:  # Between two polls.
        stalled_at = job.eval("step").df["value"].max()
        (jobs.folder / "stall").unlink()
        wait_for(lambda: job.eval("step").df["value"].min() > stalled_at + 1, "the job to move")
    frozen = [psutil.Process(int(job.ranks().df["pid"][0]))]
    frozen += [sidecar for sidecar in jobs.sidecars() if sidecar.environ()["RANK"] == "0"]
    try:
        for process in frozen:
            process.suspend()
        looks = monitor.looks
        wait_for(lambda: monitor.poll() and monitor.looks > looks, lambda: monitor.summary)
    finally:
        jobs.kill(with_sidecars=True)
    assert (monitor.stall is not first) == recovers


@pytest.mark.torch
def test_terminal_ipython_has_the_dashboard_and_the_watcher_until_ctrl_c(jobs):
    tmux = [need_program("tmux"), "-S", str(jobs.folder / "tmux")]
    job = jobs.start(STALLING)
    jobs.spawn([*tmux, "new-session", "-d", "-x", "150", f"{sys.executable} -m IPython --quick --ext dbgext"]).finish()

    def type_and_see(keys, text):
        subprocess.run([*tmux, "send-keys", *keys], check=True)
        screen = lambda: subprocess.check_output([*tmux, "capture-pane", "-p"], text=True)  # noqa: E731
        wait_for(lambda: text in screen(), screen)

    job.wait_for_log("READY")
    type_and_see([""], "In [1]")
    type_and_see(["%dist_dashboard --interval 0.3", "Enter"], "Ranks 0-1: running")
    (jobs.folder / "stall").touch()
    type_and_see([""], "rank 0 waits for rank 1")
    type_and_see(["C-c"], "In [2]")
    type_and_see(["%dist_watch --after 1", "Enter"], "Saved")
    type_and_see(["C-c"], "Watched job0: 1 hang.")


def test_the_watcher_is_no_child_of_the_command_and_ends_with_it(jobs):
    job = jobs.spawn([*DBGEXT, "run", "--watch", "--", "sh", "-c", "echo READY; exec sleep 600"]).wait_for_log("READY")
    assert len(companions(jobs)) == 1
    assert psutil.Process(job.process.pid).children() == []
    job.process.kill()
    jobs.wait_until_gone()
    # It holds stderr, so this returns only if it goes.
    assert cli("run", "--watch", "--output", jobs.folder, "--", "sh", "-c", "exit 7").returncode == 7


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ("--on-hang true", "Add --watch"),
        ("--watch --after 0", "above 0"),
        ("--watch --output /proc/nowhere", "Cannot keep snapshots in /proc/nowhere"),
    ],
)
def test_a_mistake_stops_the_job_from_starting(options, says):
    result = cli("run", *shlex.split(options), "--", "echo", "started")
    assert (result.returncode, result.stdout) == (1, "")
    assert says in result.stderr
