"""The launchers and interpreters of GPU clusters."""

import importlib
import os
import shutil
import sys
import time
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.requirements import Requirement

import dbgext
from dbgext import DbgextError
from dbgext.agent import atomic, forwarding
from dbgext.agent.identity import Identity
from dbgext.launching.pruning import prune
from dbgext.launching.run import job_environment
from dbgext.protocol.registry import KEEP_ENDED_S, Registry
from dbgext.protocol.secret import keep_copy, token_copies
from tests.harness import DBGEXT, ROOT, cli, wait_for
from tests.test_run import ONE_RANK, start_sleeper

TOKEN = "a token for this test's job"
# What DeepSpeed 0.20's pdsh runner, pdsh and ssh do between them: a shell with a fresh environment gets one line.
LAUNCHER = r"""
import os, re, subprocess, sys
prefixes, before, command = tuple(sys.argv[1].split()), sys.argv[2], sys.argv[3:]
environment = os.environ | {"PYTHONPATH": os.getcwd() + ":" + os.environ["PYTHONPATH"]}
line = ""
for name, value in environment.items():
    if name.startswith(prefixes):
        value = value.strip()
        line += f'export {name}="{value}"; ' if re.search(r"[^\w@%+=:,./-]", value) else f"export {name}={value}; "
line = re.sub("%[hun%]", "EXPANDED", line) + f"{before}; RANK=0 WORLD_SIZE=1 {' '.join(command)}"
print(line, flush=True)
login = {"HOME": os.path.join(os.getcwd(), "home"), "PATH": os.defpath, "TEST_OWNER": os.environ["TEST_OWNER"]}
sys.exit(subprocess.run(["/bin/sh", "-c", line], env=login).returncode)
"""
DEEPSPEED = "MLFLOW PYTHON MV2 UCX NCCL"
RANK = """
import os, sys, time
print("timing", os.environ.get("TORCH_NCCL_ENABLE_TIMING"), [entry for entry in sys.path if "dbgext-" in entry])
print("READY", flush=True)
if sys.argv[1:]:
    raise ValueError("on purpose")
time.sleep(3600)
"""
each_launcher = pytest.mark.parametrize("forwarded", [DEEPSPEED, "PYTHONPATH"], ids=["deepspeed", "mpirun -x"])


def start_far(jobs, options, forwarded=DEEPSPEED, before="true", env=None, arguments=()):
    """`before` runs on the far host, ahead of the rank."""
    launcher = [sys.executable, jobs.write(LAUNCHER, "launcher.py"), forwarded, before]
    command = [*DBGEXT, "run", "--name", "far", *options, "--", *launcher, sys.executable, jobs.write(RANK)]
    return jobs.spawn([*command, *arguments], env=env, name="far").wait_for_log("READY")


def registered(folder):
    registry = Registry(folder)
    return wait_for(lambda: [p for name in registry.names() for p in registry.processes(name)], "a rank", 20)[0]


def assert_read_only(job):
    assert job.stacks().failures == {}
    with pytest.raises(DbgextError, match="--read-only"):
        job.eval("1")
    with pytest.raises(DbgextError, match="--read-only, which refuses fetch"):
        job.eval("1", fetch=True)


@each_launcher
def test_options_reach_ranks_that_get_only_some_variables(forwarded, jobs, monkeypatch):
    folder = jobs.folder / 'a %h $HOME `é` "x": +41'
    monkeypatch.setenv("DBGEXT_DIR", str(folder))
    options = ["--read-only", "--bind", "127.0.0.2", "--gpu-timing"]
    running = start_far(jobs, options, forwarded, env={"DBGEXT_DIR": str(folder)})
    process = registered(folder)
    assert (process.job, process.addresses) == ("far", ["127.0.0.2"])
    assert_read_only(running.connect())
    assert "timing 1 []" in running.log
    assert "dbgext: " not in running.log


def test_post_mortem_and_its_hold_reach_them_too(jobs):
    running = start_far(jobs, ["--post-mortem", "--hold", "77"], arguments=["raise"])
    running.wait_for_log("is held for 77 s")
    assert "timing None" in running.log


def test_the_token_reaches_them_through_a_private_file_and_no_command_line(jobs, monkeypatch):
    monkeypatch.setenv("DBGEXT_TOKEN", TOKEN)
    running = start_far(jobs, [])
    registered(jobs.registry)
    assert running.connect().eval("6 * 7").df["value"][0] == 42
    (copy,) = token_copies(jobs.registry)
    assert copy.stat().st_mode & 0o077 == 0
    (entry,) = [part for part in running.log.split(":") if part.startswith("/dbgext-options/")]
    assert "token+20for" not in entry
    assert TOKEN not in running.log


@pytest.mark.parametrize("fate", ["rm", "chmod 644"], ids=["no shared folder", "readable by others"])
def test_a_rank_that_lacks_the_token_warns_once_and_is_read_only(fate, jobs):
    running = start_far(jobs, [], before=f"{fate} {jobs.registry}/key-*", env={"DBGEXT_TOKEN": TOKEN})
    registered(jobs.registry)
    assert running.log.count("dbgext: ") == running.log.count("DBGEXT_TOKEN did not reach it") == 1
    assert_read_only(running.connect())


def test_a_rank_that_is_read_only_for_lack_of_the_token_is_not_held_for_a_console(jobs):
    before = f"rm {jobs.registry}/key-*"
    running = start_far(jobs, ["--post-mortem"], before=before, env={"DBGEXT_TOKEN": TOKEN}, arguments=["raise"])
    assert running.finish() == 1
    assert "is held" not in running.log


@pytest.mark.parametrize("cut", ["/dbgext-options/*", "/DBGEXT_HOLD*"], ids=["dropped", "cut short"])
def test_a_rank_whose_options_are_lost_warns_once_and_is_read_only(cut, jobs, monkeypatch):
    running = start_far(jobs, [], before=f"PYTHONPATH=${{PYTHONPATH%{cut}}}")
    monkeypatch.setenv("DBGEXT_DIR", str(folder := jobs.folder / "home/.local/state/dbgext"))
    assert_read_only(dbgext.connect(registered(folder).job))
    assert running.log.count("dbgext: ") == running.log.count("options of `dbgext run` did not reach it") == 1


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1))
def test_any_value_survives_the_path(value):
    entry = forwarding.path_entry({"DBGEXT_NAME": value})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", f"before:{entry}:after")
        patch.setenv("DBGEXT_NAME", "")
        forwarding.restore()
        assert os.environ["DBGEXT_NAME"] == value


def test_an_inner_run_forwards_what_it_inherits(monkeypatch):
    monkeypatch.setenv("DBGEXT_READ_ONLY", "1")
    assert "/DBGEXT_READ_ONLY=1/" in job_environment()["PYTHONPATH"]


def test_a_token_has_one_copy_until_it_is_unused_for_a_week(tmp_path):
    used, unused = keep_copy(TOKEN.encode(), tmp_path), keep_copy(b"another token, as long", tmp_path)
    for copy in (used, unused):
        os.utime(copy, (0, time.time() - KEEP_ENDED_S - 1))
    assert keep_copy(TOKEN.encode(), tmp_path) == used
    prune(Registry(tmp_path))
    assert token_copies(tmp_path) == [used]


@pytest.mark.parametrize(
    ("slurm", "world_size", "has_one_host"),
    [
        ({"NTASKS": "8", "JOB_NODELIST": "gpu1"}, 8, True),
        ({"NTASKS": "8", "JOB_NODELIST": "gpu1"}, 16, False),
        ({"NTASKS": "1"}, 16, False),
        # Until they initialise, these ranks take the step's size for the job's.
        ({"NTASKS": "8", "JOB_NODELIST": "gpu[1-2]"}, 8, False),
        ({"NTASKS": "1", "JOB_NODELIST": "left,right"}, 1, False),
    ],
)
def test_one_srun_for_each_node_is_not_one_host(slurm, world_size, has_one_host):
    variables = {"MASTER_ADDR": "gpu1", "SLURM_NNODES": "1"} | {f"SLURM_{name}": slurm[name] for name in slurm}
    assert Identity(variables, 1, 0, "train.py", 0, world_size).has_one_host() is has_one_host


def test_the_required_py_spy_reads_python_3_14():
    line = next(line for line in (ROOT / "pyproject.toml").read_text().splitlines() if '"py-spy' in line)
    allowed = Requirement(line.split('"')[1]).specifier
    assert list(allowed.filter(["0.4.0", "0.4.1", "0.4.2"])) == ["0.4.2"]


# Notes each look at other threads. An ordinary interpreter claims to be a free-threaded one, until `take_gil()`.
WITHOUT_GIL = """
import os, sys, time
def take_gil():
    sys._is_gil_enabled = lambda: True
if "t" in sys.abiflags:
    def take_gil():
        from importlib import util  # This module of CPython's tests does not declare that it runs without.
        file = util.find_spec("_testmultiphase").origin
        util.module_from_spec(util.spec_from_file_location("_testmultiphase_null_slots", file))
else:
    sys.abiflags, sys._is_gil_enabled = "t", lambda: False
def current_frames(plain=sys._current_frames):
    if not sys._is_gil_enabled():
        print("UNSAFE", flush=True)
    return plain()
sys._current_frames = current_frames
print("READY", flush=True)
while not os.path.exists("go"):
    time.sleep(0.01)
answer = 42
breakpoint()
take_gil()
print("HAS GIL", flush=True)
time.sleep(3600)
"""
FREE_THREADED = shutil.which("python3.14t") or shutil.which("python3.13t")


@pytest.mark.parametrize(
    "python",
    [
        pytest.param(sys.executable, id="pretended"),
        pytest.param(FREE_THREADED, id="real", marks=pytest.mark.skipif(not FREE_THREADED, reason="needs python3.14t")),
    ],
)
def test_other_threads_are_not_read_until_there_is_a_gil(python, jobs):
    no_py_spy = {"DBGEXT_PY_SPY": "/nowhere", "PATH": "/nowhere"}
    running = start_sleeper(jobs, "free", no_py_spy, python, WITHOUT_GIL)
    job = running.connect()
    assert "PYTHON_GIL=1" in job.eval("1").failures[0]
    assert "PYTHON_GIL=1" in job.stacks().failures[0]
    assert job.ranks().df["state"][0] == "running"
    jobs.write("", "go")
    running.wait_for_log("is paused at the breakpoint")
    assert "43" in cli("pdb", stdin="p answer + 1\nc\n").stdout  # A thread that has stopped itself is safe.
    running.wait_for_log("HAS GIL")
    assert list(job.stacks().df["source"]) == ["agent"]
    assert "UNSAFE" not in running.log


def test_a_gil_that_is_on_during_an_import_does_not_count(monkeypatch, tmp_path):
    monkeypatch.setattr(atomic, "sys", SimpleNamespace(abiflags="t", flags=None, _is_gil_enabled=lambda: True))
    (tmp_path / "being_imported.py").write_text("from dbgext.agent.atomic import has_gil\nHAD_GIL = has_gil()")
    monkeypatch.syspath_prepend(tmp_path)
    assert not importlib.import_module("being_imported").HAD_GIL
    assert atomic.has_gil()


def test_gpu_timing_is_on_before_the_job_imports_anything(jobs):
    command = ["run", "--gpu-timing", "--", "sh", "-c", "echo $TORCH_NCCL_ENABLE_TIMING"]
    assert cli(*command, env=ONE_RANK | {"TORCH_NCCL_ENABLE_TIMING": "0"}).stdout == "1\n"
