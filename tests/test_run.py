"""`dbgext run` and `dbgext.start()`: what they add to a job, and what they leave alone."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import dbgext
from dbgext import DbgextError
from tests.harness import DBGEXT, PREAMBLE, ROOT, TESTS, TORCHRUN, cli, wait_for

ONE_RANK = {"RANK": "0", "WORLD_SIZE": "1"}
SLEEPER = "import time; print('READY', flush=True); time.sleep(3600)"


def start_sleeper(jobs, name, env=(), python=sys.executable, source=SLEEPER):
    """A rank without torch: the agent starts before it is imported."""
    job = jobs.spawn([*DBGEXT, "run", "--name", name, "--", python, "-c", source], env=ONE_RANK | dict(env), name=name)
    job.wait_for_log("READY")
    wait_for(lambda: name in set(dbgext.jobs().df["name"]), "the rank to register")
    return job


def test_stdio_and_the_exit_status_pass_through(jobs):
    source = "import sys; print(input().upper()); print('to stderr', file=sys.stderr); sys.exit(7)"
    done = cli(
        "run", "--", sys.executable, "-c", source, stdin="hello\n", env=ONE_RANK | {"TEST_OWNER": str(jobs.folder)}
    )
    assert (done.returncode, done.stdout, done.stderr) == (7, "HELLO\n", "to stderr\n")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_signals_pass_through_and_nothing_is_left(number, jobs):
    job = start_sleeper(jobs, "one")
    job.process.send_signal(number)
    assert job.finish() == -number
    jobs.wait_until_gone()
    assert {path.suffix for path in jobs.registry.rglob("*") if not path.is_dir()} == {"", ".jsonl", ".gz"}
    assert dbgext.jobs().df.empty


def test_the_users_own_sitecustomize_still_runs(jobs):
    jobs.write("MARK = 'mine'", "sitecustomize.py")
    job = start_sleeper(jobs, "one", {"PYTHONPATH": str(jobs.folder)})
    assert job.connect().eval("__import__('sitecustomize').MARK").df["value"][0] == "mine"


def test_the_rank_side_needs_only_the_standard_library(jobs):
    venv.create(jobs.folder / "bare")
    python = jobs.folder / "bare/bin/python"
    shutil.copytree(ROOT / "dbgext", next((jobs.folder / "bare/lib").glob("*/site-packages")) / "dbgext")
    job = jobs.spawn([python, "-m", "dbgext", "run", "--", python, "-c", SLEEPER], env=ONE_RANK).wait_for_log("READY")
    wait_for(lambda: len(dbgext.jobs().df), "the rank to register")
    assert list(job.connect().stacks().df["function"]) == ["<module>"]
    done = subprocess.run([python, "-m", "dbgext", "stacks"], capture_output=True, text=True, cwd=jobs.folder)
    assert "install dbgext without --no-deps" in done.stderr


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.torch
def test_start_from_code(when, jobs):
    start, init = "dbgext.start(); dbgext.start()", "init_process_group('gloo')"
    steps = "\n".join([start, init] if when == "before" else [init, start])
    source = f"import dbgext\nfrom torch.distributed import init_process_group\n{steps}\n"
    script = jobs.write(
        PREAMBLE + source + "dist.barrier()\nprint('READY')\ndist.recv(torch.ones(1), 1 - dist.get_rank())"
    )
    job = jobs.spawn([sys.executable, TESTS / "fork_launcher.py", 2, script])
    assert job.wait_until_hung().cause == "deadlock"
    assert len(jobs.sidecars()) == 2


@pytest.mark.torch
def test_a_launcher_that_has_a_rank_itself_is_no_rank(jobs):
    script = jobs.write(PREAMBLE + "dist.init_process_group('gloo')\n" + SLEEPER)
    wrapper = jobs.write("import subprocess, sys; subprocess.run(sys.argv[1:])", "wrapper.py")
    command = [*DBGEXT, "run", "--name", "pod", "--", sys.executable, wrapper, *TORCHRUN, "--nproc-per-node", 2, script]
    job = jobs.spawn(command, env=ONE_RANK, name="pod").wait_for_log("READY", 2)
    assert list(job.connect().eval("os.path.basename(sys.argv[0])").df["value"]) == ["train.py"] * 2


@pytest.mark.torch
def test_compiled_code_is_left_alone(jobs):
    job = jobs.start(
        """
        dist.init_process_group("gloo")
        graphs = []

        def backend(graph, inputs):
            graphs.append(graph)
            return graph.forward

        @torch.compile(fullgraph=True, backend=backend)
        def whole(x):
            dist.all_reduce(x)
            return torch.distributed._functional_collectives.all_reduce(x + 1, "sum", dist.group.WORLD) * 2

        @torch.compile(backend=backend)
        def broken(x):
            dist.broadcast(x, 0)
            (dist.irecv if dist.get_rank() else dist.isend)(x, 1 - dist.get_rank()).wait()
            return x + 1

        print("result", whole(torch.ones(1)).item(), broken(torch.ones(1)).item(), len(graphs))
        """,
        env={"PRELOAD": "torch._dynamo", "TORCH_LOGS": "dynamo"},
    )
    assert job.finish() == 0, job.log
    assert job.log.count("result 12.0 2.0 2") == 2
    assert "start tracing broken" in job.log
    assert not [line for line in job.log.splitlines() if "start tracing" in line and "dbgext/" in line]


@pytest.mark.torch
def test_read_only_refuses_code_and_locals(jobs):
    job = (
        jobs.start("dist.init_process_group('gloo')\n" + SLEEPER, 1, options=["--read-only"])
        .wait_for_log("READY")
        .connect()
    )
    for refused in (lambda: job.eval("1"), lambda: job.console(0), lambda: job.stacks(ranks=0, locals=True)):
        with pytest.raises(DbgextError, match="--read-only"):
            refused()
    assert job.stacks().failures == {}


@pytest.mark.torch
def test_an_unusable_registry_is_one_warning(jobs):
    job = jobs.start("dist.init_process_group('gloo')\ndist.barrier()", 1, env={"DBGEXT_DIR": "/dev/null/registry"})
    assert job.finish() == 0
    assert job.log.count("dbgext:") == 1


def test_no_job_several_jobs_and_a_stale_entry(jobs):
    def error(*arguments):
        done = cli(*arguments)
        assert (done.returncode, done.stderr.count("\n")) == (1, 1), done.stderr
        return done.stderr

    assert "No live job" in error("stacks")
    start_sleeper(jobs, "one"), start_sleeper(jobs, "two")
    assert "Several jobs are live: two, one" in error("stacks")
    jobs.kill(with_sidecars=True)
    jobs.wait_until_gone()
    assert "The last one, two, has ended" in error("stacks")
    assert "without a note" in error("stacks", "--job", "one")
    again = start_sleeper(jobs, "one")
    assert list(dbgext.connect().ranks().df["pid"]) == [again.process.pid]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--"], 1, "no command"),
        (["--", "no-such-program"], 127, "Cannot run"),
        (["--name", "a/b", "true"], 1, "cannot name"),
    ],
)
def test_bad_run_commands(arguments, status, message):
    done = cli("run", *arguments)
    assert (done.returncode, done.stderr.count("\n")) == (status, 1)
    assert message in done.stderr


@pytest.mark.torch
def test_a_silent_rank_is_a_row_and_the_others_show(jobs):
    job = jobs.start(TESTS / "zoo/healthy_ddp.py", env={"PRELOAD": "torch._dynamo"}).wait_for_log("READY")
    jobs.sidecars()[0].suspend()
    try:
        stacks = job.connect(timeout=1).stacks()
        assert list(stacks.failures.values()) == ["no answer in 1 s"]
        assert stacks.df["rank"].nunique() == 1
        assert job.connect(timeout=0.5).diagnose().culprits == []
    finally:
        jobs.sidecars()[0].resume()


def test_a_killed_sidecar_comes_back(jobs):
    job = start_sleeper(jobs, "one")
    killed = jobs.sidecars()[0]
    killed.kill()
    wait_for(lambda: killed not in jobs.sidecars(), "the sidecar to end")

    def answers():
        with contextlib.suppress(dbgext.DbgextError):  # Meanwhile, another job may take its port.
            return not job.connect().stacks(ranks=0).failures

    wait_for(answers, "a new sidecar")


@pytest.mark.parametrize(("program", "message"), [(None, "pip install py-spy"), ("Permission Denied", "SYS_PTRACE")])
def test_without_py_spy_or_ptrace(program, message, jobs):
    fake = jobs.write(f"#!/bin/sh\necho '{program}' >&2; exit 1", "py-spy")
    fake.chmod(0o755 if program else 0o644)
    job = start_sleeper(jobs, "one", {"DBGEXT_PY_SPY": str(fake), "PATH": "/nowhere"})
    stacks = job.connect().stacks(native=True)
    assert message in str(stacks)
    assert list(stacks.df["source"]) == ["agent"]
    job.process.send_signal(signal.SIGSTOP)
    wait_for(lambda: message in job.connect().stacks().failures.get(0, ""), "the reason")


def other_pythons():
    root = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for version in ("3.10", "3.11", "3.12", "3.13"):
        found = [*root.glob(f"versions/{version}.*/bin/python"), shutil.which(f"python{version}")]
        yield pytest.param(
            found[0], id=version, marks=[pytest.mark.skipif(not found[0], reason=f"needs Python {version}")]
        )


@pytest.mark.parametrize("python", list(other_pythons()))
def test_the_console_on_each_python(python, jobs):
    script = jobs.write(
        """\
        import time
        def inner(x):
            y = x + 1
            return y
        def outer():
            stop = shared = 0
            read = lambda: shared
            while not stop:
                time.sleep(0.01)
                got = inner(1)
            print("ends", stop, got, read())
            breakpoint()
            print("after " + str(stop), flush=True)
            time.sleep(3600)
        print("READY", flush=True)
        outer()
        """
    )
    job = start_sleeper(jobs, "one", python=python, source=f"import runpy; runpy.run_path({str(script)!r})")
    commands = "b inner|c|w|x = 40|up|stop = 5|shared = 6|down|display y|n|r|cl|c|stop = 8|unt 13|".replace("|", "\n")
    output = cli("pdb", stdin=commands).stdout
    job.wait_for_log("after")
    assert "ends 5 41 6\nafter 8" in job.log, output
    assert "display y: 41" in output
    assert "***" not in output
    assert job.connect().eval("[stop, got]").df["value"][0] == [8, 41]
    assert "\n9\n" in cli("pdb", stdin="stop += 1\np read() and stop\n").stdout
