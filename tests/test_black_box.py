"""The black box of real ranks: when it is written, what it survives, and what the job sees of it."""

import gzip
import json
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

import dbgext
from dbgext.protocol.registry import LOST, Registry
from dbgext.sidecar.last_look import LastLook
from tests.answers import ENDED, answer
from tests.harness import DBGEXT, TESTS, line_of, wait_for
from tests.test_run import ONE_RANK, start_sleeper

STALLING = TESTS / "stalling.py"


def boxes(jobs):
    return sorted(jobs.registry.glob("jobs/*/boxes/*/*.gz"))


def contents(jobs):
    return [json.loads(gzip.decompress(path.read_bytes())) for path in boxes(jobs)]


def run_rank(jobs, source, env=(), name="J"):
    """One rank without torch, to its end."""
    command = [*DBGEXT, "run", "--name", name, "--", sys.executable, jobs.write(source)]
    job = jobs.spawn(command, env=ONE_RANK | dict(env), name=name)
    job.finish()
    jobs.wait_until_gone()
    return job


# A rank without torch does not wait for its sidecar.
ONCE_NOTED = """
import ctypes, faulthandler, glob, os, sys, time
while not glob.glob(os.environ["DBGEXT_DIR"] + "/jobs/*/*.jsonl"):
    time.sleep(0.01)
"""


@pytest.mark.torch
def test_it_is_written_only_in_a_stall_and_outlives_every_process(jobs):
    job = jobs.start(STALLING, 3).wait_for_log("READY")
    assert boxes(jobs) == []
    (jobs.folder / "stall").touch()
    wait_for(lambda: len(boxes(jobs)) == 3, "the boxes")
    (jobs.folder / "stall").unlink()
    wait_for(lambda: not boxes(jobs), "the boxes to be withdrawn")

    (jobs.folder / "stall").touch()
    wait_for(lambda: len(boxes(jobs)) == 3, "the boxes")
    assert all(box["look"]["status"]["idle"] > 4 for box in contents(jobs))  # This pause has a precedent.
    assert {path.stat().st_mode & 0o777 for path in boxes(jobs)} == {0o600}
    jobs.kill(with_sidecars=True)
    jobs.wait_until_gone()
    verdict = job.connect().diagnose()
    assert answer(verdict) == {"state": "hung", "culprits": [2], "cause": "absent"}
    assert verdict.where[0]["line"] in (line_of(STALLING, "# stalls here"), line_of(STALLING, "while os.path"))


@pytest.mark.torch
def test_a_rank_that_is_stopped_before_its_first_heartbeat_in_training_has_one_too(jobs):
    job = jobs.start(TESTS / "zoo/sigstop_rank.py", 2).wait_for_log("READY")
    wait_for(lambda: len(boxes(jobs)) == 2, "the boxes")
    assert all(box["look"]["status"]["idle"] < 10 for box in contents(jobs))  # It is not taken to be starting.
    jobs.kill(with_sidecars=True)
    jobs.wait_until_gone()
    assert answer(job.connect().diagnose()) == {"state": "hung", "culprits": [1], "cause": "stopped"}


@pytest.mark.torch
def test_gloos_abort_keeps_its_signal_and_the_jobs_stderr_gets_both_sides(jobs):
    zoo_job = ENDED["ended/larger_tensor"]
    job = zoo_job.start(jobs, is_forked=True)
    assert job.finish() == signal.SIGABRT
    jobs.wait_until_gone()
    zoo_job.check(verdict := job.connect().diagnose())
    assert job.log.count(f"dbgext: {verdict.summary}\n") == job.log.count("dbgext: FAILED") == 1
    assert "Fatal Python error" not in job.log


@pytest.mark.torch
def test_the_watchdogs_abort_leaves_boxes_and_dumps_in_the_jobs_own_folder(jobs):
    source = ENDED["ended/watchdog_timeout"].script.read_text().replace("seconds=25", "seconds=6")
    hasty = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "500", "XDG_CACHE_HOME": str(jobs.folder / "cache")}
    job = jobs.start(jobs.write(source), 3, emulated=True, env=hasty).wait_for_log("READY", timeout=180)
    wait_for(lambda: list(job.connect().ranks().df["state"]) == ["exited", "exited", "running"], lambda: job.log)
    while_one_lives = job.connect().diagnose()
    job.kill_ranks()
    jobs.wait_until_gone()
    for verdict in (while_one_lives, job.connect().diagnose()):
        ENDED["ended/watchdog_timeout"].check(verdict)
    assert list(jobs.registry.glob("jobs/*/dumps-*/comm_lib_trace_rank_0"))
    assert not list(jobs.folder.glob("cache/torch/comm_lib*"))
    assert job.log.count("dbgext: FAILED. On this host") == 1  # That environment has only the rank side.


@pytest.mark.torch
def test_the_watchers_snapshot_stands_in_for_boxes(jobs):
    job = jobs.start(STALLING, options=["--watch"], env={"DBGEXT_BLACK_BOX": "0"}).wait_for_log("READY")
    (jobs.folder / "stall").touch()
    job.wait_for_log("Saved")
    jobs.kill(with_sidecars=True)
    wait_for(lambda: dbgext.jobs().df.empty, "the kernel to have ended the ranks")
    assert boxes(jobs) == []
    verdict = job.connect().diagnose()
    assert answer(verdict) == {"state": "hung", "culprits": [1], "cause": "absent"}
    (snapshot,) = jobs.folder.glob("*.zip")
    assert f"the watcher saved this hang in {snapshot}" in str(verdict)
    snapshot.unlink()
    assert job.connect().diagnose().state == "unknown"


def test_a_crash_keeps_its_signal_and_its_line_but_a_childs_is_not_the_ranks(jobs):
    source = f"""{ONCE_NOTED}
if os.fork() == 0:
    os.abort()
print(os.waitstatus_to_exitcode(os.wait()[1]), faulthandler.is_enabled(), flush=True)
ctypes.string_at(0)  # crashes
"""
    job = run_rank(jobs, source)
    assert (job.process.returncode, job.log) == (-signal.SIGSEGV, "-6 False\n")
    line = line_of(jobs.folder / "train.py", "# crashes")
    assert job.connect().diagnose().summary == f"FAILED: rank 0 crashed with SIGSEGV (train.py:{line})."


@pytest.mark.parametrize("env", [{}, {"PYTHONFAULTHANDLER": "1"}], ids=["by itself", "by variable"])
def test_a_job_that_wants_faulthandler_gets_it(env, jobs):
    source = f"{ONCE_NOTED}\nif not faulthandler.is_enabled():\n    faulthandler.enable()\n"
    job = run_rank(jobs, source + "assert faulthandler.is_enabled()\nos.abort()", env)
    assert job.process.returncode == -signal.SIGABRT
    assert job.log.startswith("Fatal Python error: Aborted")


def test_a_stopped_sidecar_does_not_keep_a_crashed_rank_alive(jobs):
    job = start_sleeper(jobs, "J")
    (sidecar,) = jobs.sidecars()
    sidecar.suspend()
    try:
        job.process.send_signal(signal.SIGABRT)
        assert job.process.wait(20) == -signal.SIGABRT
    finally:
        sidecar.resume()


def test_sigterm_to_every_process_is_a_termination_even_if_the_rank_then_raises(jobs):
    source = """
import glob, os, signal, time
def on_sigterm(*_):
    while not glob.glob(os.environ["DBGEXT_DIR"] + "/jobs/*/boxes/*/*.gz"):
        time.sleep(0.01)
    raise OSError("The disk has gone.")
signal.signal(signal.SIGTERM, on_sigterm)
print("READY", flush=True)
time.sleep(3600)
"""
    job = start_sleeper(jobs, "J", source=source)
    job.connect().ranks()  # It serves only once it has its handler.
    for process in jobs.processes():
        process.terminate()
    assert job.finish() == 1
    jobs.wait_until_gone()
    assert answer(job.connect().diagnose()) == {"state": "failed", "culprits": [], "cause": "terminated"}


def test_no_secret_is_written(jobs, monkeypatch):
    secrets = {"DBGEXT_TOKEN": "ours-" * 4, "WANDB_API_KEY": "f00dfeed12345678"}
    monkeypatch.setenv("DBGEXT_TOKEN", secrets["DBGEXT_TOKEN"])
    source = (
        f"{ONCE_NOTED}\nraise OSError(os.environ['DBGEXT_TOKEN'], os.environ['WANDB_API_KEY'], 's3://me:' + 'pw1@b')"
    )
    run_rank(jobs, source, secrets)
    written = json.dumps(contents(jobs)) + "".join(path.read_text() for path in jobs.registry.glob("jobs/J/*.jsonl"))
    assert "OSError" in json.dumps(contents(jobs))
    assert not [secret for secret in (*secrets.values(), "me:pw1") if secret in written]


def test_a_disk_that_takes_no_box_costs_one_warning(jobs):
    folder = Registry(jobs.registry).folder_of("J")
    folder.mkdir(parents=True)
    (folder / "boxes").symlink_to("/dev/full")
    job = run_rank(jobs, f"{ONCE_NOTED}\nraise KeyError(1)")
    assert (job.process.returncode, job.log.count("dbgext:")) == (1, 1)
    assert "cannot write the black box" in job.log
    assert (folder / LOST).exists()
    assert dbgext.connect("J").diagnose().cause == "raised"  # From the registry's note.


def test_a_pipe_that_the_rank_closes_is_not_held_open(jobs):
    source = "import os, time; print('READY', flush=True); os.close(1); os.close(2); time.sleep(3600)"
    command = [*DBGEXT, "run", "--", sys.executable, "-c", source]
    job = jobs.spawn(command, env=ONE_RANK, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert job.process.stdout.read() == b"READY\n"
    assert job.process.poll() is None


def test_a_look_amid_which_the_pause_ended_is_not_kept_for_the_next():
    """The recorder is read first and the status last, and no real rank moves on cue between the two."""
    history = SimpleNamespace(last_beat={"importing": False}, pause_began=1.0)
    history.idle_for, history.longest_pause_here = lambda: 5.0, lambda: 0.0
    rank = SimpleNamespace(history=history, exception=None, process=SimpleNamespace(world_size=4))
    looks = [
        {"status": {"state": "running", "issued": 3}, "communication": {"issued": issued, "recorders": []}}
        for issued in (2, 3)
    ]
    last_look = LastLook(rank, lambda _: looks.pop(0))
    assert (last_look.follow(), last_look.is_of_a_stall) == (False, False)
    assert (last_look.follow(), last_look.is_of_a_stall) == (True, True)
