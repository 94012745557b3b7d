"""`profile`, `sample` and `counters` on live ranks, and above all that they leave the job as it was."""

import json
import os
import re
import signal

import pytest

from dbgext import DbgextError
from dbgext.gathering import windows
from dbgext.protocol import handlers
from tests.harness import DBGEXT, TESTS, cli, jobs_in, wait_for

pytestmark = pytest.mark.torch

IS_PROFILING = "torch.autograd.profiler._is_profiler_enabled"
# Files steer it: while `hang` is there rank 1 blocks, and while `warm` or `own` is there the job's profiler is on.
STEERED = """
from torch.profiler import profile, schedule
def step():
    torch.ones(8, 8) @ torch.ones(8, 8)
    time.sleep(0.01)
dist.init_process_group("gloo")
print("READY", flush=True)
while True:
    step()
    if dist.get_rank() == 0:
        continue
    if os.path.exists("hang"):
        print("HANGING", flush=True)
        with torch.monitor._WaitCounter("<b>pipe</b>").guard():
            open("hang").read()
    if os.path.exists("own"):
        with profile(schedule=schedule(wait=0, warmup=1, active=1)) as own:
            print("WARMING", flush=True)
            while os.path.exists("warm"):
                step()
            own.step()
            print("RECORDING", flush=True)
            step()
            while os.path.exists("own"):
                step()
        print("OWN " + str(any(event.name == "aten::mm" for event in own.events())), flush=True)
    if os.path.exists("fork"):
        os.unlink("fork")
        if os.fork() == 0:
            print(f"CHILD {torch.autograd.profiler._is_profiler_enabled}", flush=True)
            os._exit(0)
        os.wait()
"""


@pytest.fixture(scope="module")
def steered(tmp_path_factory):
    with jobs_in(tmp_path_factory.mktemp("steered")) as jobs:
        running = jobs.start(STEERED, env={"PRELOAD": "torch._inductor.config"}).wait_for_log("READY", 2)
        yield jobs, running, running.connect()


def profiling(job):
    return job.eval(IS_PROFILING).df["value"].tolist()


def profile_in_the_background(jobs, running, job, *options):
    command = jobs.spawn([*DBGEXT, "profile", "--job", running.name, *options])
    wait_for(lambda: profiling(job) == [True, True], lambda: f"the profilers to start:\n{command.log}")
    return command


def test_shapes_memory_and_stacks(steered, tmp_path):
    _, running, job = steered
    plain = job.profile(duration=0.2, ranks=1).df
    assert set(plain["rank"]) == {1}
    assert not {"shapes", "bytes"} & set(plain.columns)
    assert "python" not in set(plain["kind"])
    events = job.profile(duration=0.3, shapes=True, memory=True, stacks=True).df
    assert events.loc[events["name"] == "aten::mm", "shapes"].iloc[0] == [[8, 8], [8, 8]]
    assert 8 * 8 * 4 in set(events["bytes"])
    assert events["name"].str.endswith("): step").any()

    done = cli("profile", "--job", running.name, "--duration", 0.2, "--json", "--output", tmp_path / "all.json")
    assert [row["rank"] for row in json.loads(done.stdout)["breakdown"]] == [0, 1]
    assert {event["pid"] for event in json.loads((tmp_path / "all.json").read_text())["traceEvents"]} == {1, 2}


def test_an_interrupted_profile_leaves_no_profiler_running(steered):
    jobs, running, job = steered
    command = profile_in_the_background(*steered, "--duration", 60)
    assert set(job.profile(duration=0.1).failures.values()) == {
        "another `profile` is still running in it. Try again when that has ended"
    }
    (jobs.folder / "fork").touch()
    running.wait_for_log("CHILD False")
    command.process.send_signal(signal.SIGINT)
    command.process.wait(20)
    assert "Traceback" not in command.log
    wait_for(lambda: profiling(job) == [False, False], "the profilers to stop", timeout=10)
    assert job.profile(duration=0.1).failures == {}


def test_the_profiler_stops_when_its_client_is_killed(steered):
    profile_in_the_background(*steered, "--duration", 1.5).process.kill()
    wait_for(lambda: profiling(steered[2]) == [False, False], "the profilers to stop", timeout=10)


def test_the_jobs_own_profiler_comes_first(steered):
    jobs, running, job = steered
    command = profile_in_the_background(*steered, "--duration", 2)
    for name in ("warm", "own"):
        (jobs.folder / name).touch()
    assert command.finish() == 0
    assert "rank 1: cut short, since the job started its own profiler" in command.log
    for name, sign in (("warm", "WARMING"), ("own", "RECORDING")):
        running.wait_for_log(sign)
        profile = job.profile(duration=0.1)
        assert "the job's own profiler is running" in profile.failures[1]
        assert profile.breakdown["rank"].tolist() == [0]
        (jobs.folder / name).unlink()
    running.wait_for_log("OWN True")
    assert job.profile(duration=0.1).failures == {}


def test_a_hung_rank_is_a_row_and_shows_in_samples_and_counters(steered):
    jobs, running, job = steered
    os.mkfifo(pipe := jobs.folder / "hang")
    running.wait_for_log("HANGING")
    try:
        profile = job.profile(duration=0.2, timeout=2)
        assert "hung or in a long step" in profile.failures[1]
        assert "rank 1: its main thread stayed in one call" in str(profile)
        assert profile.breakdown["rank"].tolist() == [0]
        assert "No rank gave a trace" in job.profile(ranks=1, duration=0.1, timeout=1)._repr_html_()

        counters = job.counters(interval=0.1)
        assert counters.df.query("active > 0")[["rank", "counter"]].values.tolist() == [[1, "<b>pipe</b>"]]
        assert "Active now: &lt;b&gt;pipe&lt;/b&gt; on rank 1" in counters._repr_html_()
        samples = job.sample(duration=0.5, slow=1)
        assert samples.df.query("rank == 1 and main")["code"].tolist() == ['open("hang").read()']
    finally:
        with pipe.open("w"):
            pipe.unlink()
    assert job.profile(duration=0.1).failures == {}  # The start that was given up never came.


def test_native_samples(steered, tmp_path):
    samples = steered[2].sample(ranks=0, duration=1, native=True, output=tmp_path / "flames.html")
    functions = {frame.function for stack in samples.df["stack"] for frame in stack}
    assert "step" in functions
    assert any("sleep" in function or "select" in function for function in functions)
    assert "step (train.py:" in (tmp_path / "flames.html").read_text()
    samples.save(tmp_path / "flames.json")
    assert json.loads((tmp_path / "flames.json").read_text()) == json.loads(samples.to_json())
    with pytest.raises(DbgextError, match="--slow"):
        samples.differential  # noqa: B018


def test_limits_are_named(steered, monkeypatch):
    job = steered[2]
    for duration in (0, -1, 61, float("nan"), "soon"):
        with pytest.raises(DbgextError, match="limit of 60"):
            job.profile(duration=duration)
    assert "limit of 60" in job._ask(handlers.PROFILE({"duration": 3600}), 0, None).failures[0].text
    with pytest.raises(DbgextError, match="from 1 to 1000"):
        job.sample(rate=5000)
    with pytest.raises(DbgextError, match="no web address"):
        job.profile(perfetto_url="javascript:alert(1)")
    monkeypatch.setattr(windows, "MAX_MEASURED_RANKS", 1)
    with pytest.raises(DbgextError, match="over the limit of 1 for one profile"):
        job.profile()


def test_counter_rates(jobs):
    running = jobs.start("""
        dist.init_process_group("gloo")
        print("READY", flush=True)
        while True:
            with torch.monitor._WaitCounter("naps").guard():
                time.sleep(0.02)
            time.sleep(0.06 * dist.get_rank())
    """).wait_for_log("READY", 2)
    naps = running.connect().counters().df.query("counter == 'naps'").set_index("rank")
    assert naps.loc[0, "calls_per_s"] > 2 * naps.loc[1, "calls_per_s"] > 0
    assert naps.loc[0, "waiting_pct"] > 80 > 45 > naps.loc[1, "waiting_pct"]


# glibc then unmaps what is freed, so that a stray write is a crash.
STRICT_MALLOC = {"MALLOC_MMAP_THRESHOLD_": "4096", "MALLOC_TRIM_THRESHOLD_": "0"}


def test_what_outlasts_a_window_does_not_write_into_its_freed_buffers(jobs):
    source = """
        dist.init_process_group("gloo")
        print("READY", flush=True)
        while True:
            with torch.profiler.record_function("epoch"):
                for _ in range(3):
                    for _ in range(600):  # More than the profiler's first buffer holds.
                        torch.empty(1)
                    transfer = (dist.isend if dist.get_rank() else dist.irecv)(torch.ones(1), 1 - dist.get_rank())
                    collective = dist.all_reduce(torch.ones(1), async_op=True)
                    time.sleep(0.02)
                    transfer.wait()
                    time.sleep(0.02 + 0.03 * dist.get_rank())
                    collective.wait()
    """
    job = jobs.start(source, env=STRICT_MALLOC).wait_for_log("READY", 2).connect()
    for _ in range(16):
        assert job.profile(duration=0.12).failures == {}


def test_a_collective_that_stays_in_flight_delays_the_stop(jobs):
    source = """
        dist.init_process_group("gloo")
        print("READY", flush=True)
        while not (torch._C._autograd._profiler_enabled() or os.path.exists("go")):
            time.sleep(0.01)
        for _ in range(600):
            torch.empty(1)
        collective = dist.all_reduce(torch.ones(1), async_op=True)
        while not collective.is_completed() or torch._C._autograd._profiler_enabled():
            time.sleep(0.01)
        dist.barrier()
    """
    running = jobs.start(source, env=STRICT_MALLOC).wait_for_log("READY", 2)
    assert "left an operation pending" in running.connect().profile(0, 3, duration=0.3).failures[0]
    (jobs.folder / "go").touch()
    assert running.finish() == 0


def test_windows_amid_async_collectives_and_backward_change_no_loss(jobs):
    script = TESTS / "slow/async_training.py"
    running = jobs.start(script).wait_for_log("READY")
    job = running.connect()
    for window in range(16):
        assert job.profile(duration=0.05, stacks=window % 4 == 0, memory=window % 4 == 1).failures == {}
    # The job ends under a running profiler.
    command = profile_in_the_background(jobs, running, job, "--duration", 60)
    (jobs.folder / "stop").touch()
    assert running.finish() == 0, running.log
    command.finish()
    results = sorted(re.findall(r"DONE rank=(\d) steps=(\d+) losses=(\w+)", running.log))
    assert len(results) == 2
    untouched = jobs.start(script, arguments=[results[0][1]])
    assert untouched.finish() == 0
    assert sorted(re.findall(r"DONE rank=(\d) steps=(\d+) losses=(\w+)", untouched.log)) == results
