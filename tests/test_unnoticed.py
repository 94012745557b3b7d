"""The job must not notice dbgext: each program runs with and without it, and ends, prints and lasts alike."""

import os
import re
import subprocess
import sys
import textwrap
import time

import pytest

import dbgext
from tests.harness import DBGEXT, PREAMBLE, ROOT, TESTS, cli, wait_for
from tests.test_run import ONE_RANK, other_pythons

# Whatever it must see of dbgext, the job does only once it has been examined.
AFTER_A_VISIT = """
import os, sys, time
print("READY", flush=True)
while "DBGEXT_LAUNCH" in os.environ and not os.path.exists("visited"):
    time.sleep(0.01)
"""
# Two ranks may write their lines into each other, and then their line ends follow together.
TORCHS_OWN_LOG = re.compile(r"^\[Gloo.*\[Gloo.*\n\n|^\[(Gloo|W\d|E\d|\d\] \d{4}-).*\n", re.MULTILINE)


def assert_unnoticed(jobs, command, env=(), visit=None, status=0):
    """Returns the output. `visit` is given the job under dbgext while that waits."""
    runs = []
    for before in ([], [*DBGEXT, "run", "--name", "J", "--"]):
        began = time.monotonic()
        job = jobs.spawn([*before, *command], env=dict(env), name="J", cwd=jobs.folder / "cwd")
        if before and visit:
            job.wait_for_log("READY")
            wait_for(lambda: len(dbgext.jobs().df), "the job to register")
            visited = time.monotonic()
            visit(job.connect())
            began += time.monotonic() - visited
            (jobs.folder / "cwd/visited").touch()
        ended = job.finish()
        output = re.sub(r"(?m)^dbgext: \S+ (evaluates|opens) .*\n", "", TORCHS_OWN_LOG.sub("", job.log))
        runs.append((ended, sorted(output.splitlines()), time.monotonic() - began))
    plain, under_dbgext = runs
    assert plain[0] == status, plain[1]
    assert under_dbgext[:2] == plain[:2]
    assert under_dbgext[2] < 2 * plain[2] + 10  # Against a wait. The benchmarks have the overhead.
    return plain[1]


@pytest.fixture(autouse=True)
def _a_working_folder_without_the_jobs_modules(jobs):
    (jobs.folder / "cwd").mkdir()


@pytest.fixture(params=list(other_pythons()))
def python(request, tmp_path):
    """With no packages, whose `.pth` files would import modules before the agent does."""
    subprocess.run([request.param, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    return tmp_path / "bare/bin/python"


def torch_job(jobs, source, nproc=2):
    return [sys.executable, TESTS / "fork_launcher.py", nproc, jobs.write(PREAMBLE + textwrap.dedent(source))]


def look_at(job):
    assert job.stacks(locals=True).failures == {}
    assert job.eval("note('from eval')").failures == {}
    assert job.env().failures == {}
    assert job.diagnose().failures == {}


def debug(job):
    look_at(job)
    assert "***" not in str(job.pdb(0, command=["where", "list", "pp note('from pdb')", "next", "display 1"]))


def test_a_job_that_waits_for_all_its_threads(python, jobs):
    source = f"""
import logging, threading
note = logging.getLogger("job").warning  # It asks `threading` for the current thread, which then lists that.
logging.basicConfig(handlers=[logging.NullHandler()])
threading.Thread(target=int).start()
{AFTER_A_VISIT}
for thread in threading.enumerate():
    if thread is not threading.current_thread():
        thread.join()
while threading.active_count() > 1:
    time.sleep(0.01)
print([thread.name for thread in threading.enumerate()])
"""
    output = assert_unnoticed(jobs, [python, jobs.write(source)], ONE_RANK, debug)
    assert "['MainThread']" in output


def modules_of_the_agent(python):
    """Those that a file of the job could stand in for."""
    program = "import sys; known = set(sys.modules); import dbgext.agent.torch_hooks, dbgext.agent.startup\n"
    program += "new = [name for name in set(sys.modules) - known if '.' not in name and name != 'dbgext']\n"
    program += "print(*(name for name in new if sys.modules[name].__spec__.origin not in ('built-in', 'frozen')))"
    names = subprocess.check_output([python, "-c", program], cwd=ROOT, text=True).split()
    assert {"resource", "cmd", "queue", "json", "pdb"} <= set(names)
    return sorted(names)


@pytest.mark.parametrize("place", ["beside the script", "on PYTHONPATH", "on a path that it adds"])
def test_a_job_with_modules_named_like_each_of_the_agents(python, place, jobs):
    names = modules_of_the_agent(python)
    folder = jobs.folder if place == "beside the script" else jobs.folder / "lib"
    folder.mkdir(exist_ok=True)
    for name in names:
        (folder / f"{name}.py").write_text(f"print('running the own {name}')")
    source = f"note = len\n{AFTER_A_VISIT}\nsys.path.insert(0, {str(folder)!r})\n"
    source += f"for name in {names}:\n    print(__import__(name).__file__)"
    # `dbgext run` is a Python program itself, and does not get that path.
    with_path = ["sh", "-c", f'PYTHONPATH="$PYTHONPATH:{folder}" exec "$@"', "sh"] * (place == "on PYTHONPATH")
    output = assert_unnoticed(jobs, [*with_path, python, jobs.write(source)], ONE_RANK, look_at)
    assert {f"{folder / name}.py" for name in names} <= set(output)


def test_a_console_on_a_job_with_modules_named_like_pdbs(python, jobs):
    names = ["pdb", "bdb", "cmd", "code", "codeop", "glob", "pprint", "resource"]
    for name in names:
        jobs.write(f"print('running the own {name}')", f"{name}.py")
    source = f"import cmd\nnote = len\n{AFTER_A_VISIT}\nimport {', '.join(names)}"
    assert len(assert_unnoticed(jobs, [python, jobs.write(source)], ONE_RANK, debug)) == 1 + len(names)


def test_the_standard_library_is_the_same_for_the_job(jobs):
    (jobs.folder / "lib").mkdir()
    jobs.write("print('running the own selectors')", "lib/selectors.py")
    source = f"""
import sys
known = set(sys.modules)
import subprocess, json.decoder, pickle, runpy
sys.path.insert(0, {str(jobs.folder / "lib")!r})
import selectors  # subprocess has imported it already.
print(selectors is subprocess.selectors, pickle.loads(pickle.dumps(json.JSONDecoder)), type(json.__spec__.loader))
print([name for name in ("pdb", "resource", "readline") if name in sys.modules])
sys.argv[1:] = ["--help"]
runpy.run_module("dis", run_name="__main__")
"""
    assert "[]" in assert_unnoticed(jobs, [sys.executable, jobs.write(source)], ONE_RANK)


def test_no_module_of_the_standard_library_exists_twice(python, jobs):
    output = assert_unnoticed(jobs, [python, TESTS / "stdlib_census.py"], ONE_RANK)
    assert "kernel" in output


def test_a_standard_library_that_is_reached_through_a_link(jobs):
    link = jobs.folder / "stdlib"
    link.symlink_to(os.path.dirname(os.__file__))
    source = f"""
import gc, sys
sys.path.insert(0, {str(link)!r})
import threading, queue
print(sum(type(each) is type(sys) and each.__name__ == "threading" for each in gc.get_objects()))
"""
    assert assert_unnoticed(jobs, [sys.executable, jobs.write(source)], ONE_RANK) == ["1"]


@pytest.mark.torch
def test_a_job_that_sets_the_recorders_size_pickles_torch_and_has_a_resource_module(jobs):
    jobs.write("LIMIT = 7", "resource.py")
    source = """
    import json, pickle, resource
    import torch.distributed.distributed_c10d as c10d
    print(resource.LIMIT, [name for name in os.environ if name.startswith("TORCH_")])
    os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "2100")
    dist.init_process_group("gloo")
    for _ in range(2200):
        dist.barrier()
    print(len(json.loads(torch._C._distributed_c10d._dump_fr_trace_json())["entries"]), "entries")
    owners = [dist, c10d, sys.modules["torch.multiprocessing.spawn"], torch.autograd.profiler.profile]
    for owner in owners:
        for name, value in vars(owner).items():
            if isinstance(value, type(lambda: 0)):
                try:
                    print(name, value.__module__, value.__qualname__, pickle.loads(pickle.dumps(value)) is value)
                except (pickle.PicklingError, AttributeError):
                    print(name, "cannot be pickled")
    print(dist.rendezvous is c10d.rendezvous)

    class Own(dist.Store):
        def set(self, key, value):
            print("the own store sets", key)

    dist.PrefixStore("outer", own := Own()).set("key", "")
    store = dist.HashStore()
    store.set("one", "1"), store.wait(["one"]), print(store.get("one"), store.add("count", 2))
    for wrong in (lambda: own.get("key"), lambda: store.get(1), lambda: store.wait(["two"], c10d.timedelta(0, 0.01))):
        try:
            wrong()
        except Exception as error:
            print(type(error))
    dist.destroy_process_group()
    """
    environment = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    output = assert_unnoticed(jobs, [sys.executable, jobs.write(PREAMBLE + textwrap.dedent(source))], environment)
    assert {"7 []", "2100 entries", "b'1' 2", "rendezvous torch.distributed.rendezvous rendezvous True"} <= set(output)


@pytest.mark.torch
def test_each_wrapped_method_inside_torch_compile(jobs):
    source = """
    dist.init_process_group("gloo")
    graphs = []

    def backend(graph, inputs):
        graphs.append(len(graph.graph.nodes))
        return graph.forward

    @torch.compile(backend=backend)
    def step(x):
        x = x + 1
        work = (dist.irecv if dist.get_rank() else dist.isend)(x, 1 - dist.get_rank())
        y = x * 3
        work.is_completed()
        work.wait()
        dist.broadcast(x, 0, async_op=True).wait()
        (dist.recv if dist.get_rank() else dist.send)(x, 1 - dist.get_rank())
        return x + y * 0

    sys.stdout.write(f"{step(torch.ones(1))} {step(torch.ones(1))} {graphs}\\n")
    dist.destroy_process_group()
    """
    output = assert_unnoticed(jobs, torch_job(jobs, source), {"PRELOAD": "torch._dynamo"})
    assert sum(line.startswith("tensor([2.]) tensor([2.]) [") for line in output) == 2


@pytest.mark.torch
def test_the_processes_of_an_async_save_are_no_second_job(jobs):
    source = f"""
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

if __name__ == "__main__":
    dist.init_process_group("gloo")
    state = {{"weight": torch.ones(4)}}
    folder = os.environ.get("DBGEXT_LAUNCH", "plain")
    dcp.async_save(state, checkpoint_id=folder, async_checkpointer_type=AsyncCheckpointerType.PROCESS).result()
    dist.barrier()
    if dist.get_rank() == 0:
{textwrap.indent(AFTER_A_VISIT, " " * 8)}
    dist.barrier()
    dist.destroy_process_group()
"""

    def visit(job):
        assert list(dbgext.jobs().df["ranks"]) == [2]
        assert len(jobs.sidecars()) == 2
        assert cli("diagnose").returncode == 0

    assert_unnoticed(jobs, torch_job(jobs, source), {"DCP_USE_PREFIX_STORE": "0"}, visit)


@pytest.mark.torch
def test_a_job_that_is_started_after_a_group_has_ended_is_a_job(jobs):
    source = """
def work(rank):
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/second", rank=rank, world_size=1)
    print("READY", flush=True)
    time.sleep(3600)

if __name__ == "__main__":
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/first", rank=0, world_size=1)
    dist.destroy_process_group()
    torch.multiprocessing.start_processes(work, start_method="fork")
"""
    jobs.spawn([*DBGEXT, "run", "--", sys.executable, jobs.write(PREAMBLE + source)]).wait_for_log("READY")
    assert len(dbgext.jobs().df) == 2


def test_a_forgotten_breakpoint_waits_once_and_is_skipped_from_then_on(jobs):
    script = jobs.write("for step in range(50):\n    breakpoint()\nbreakpoint()\nprint('done', step)")
    job = jobs.spawn([*DBGEXT, "run", "--hold", "0.3", "--", sys.executable, script], env=ONE_RANK)
    assert job.finish() == 0
    assert job.log.count("It goes on in 300 ms. Connect with") == 2
    assert re.findall(r"skips the breakpoint at (\S+) from now on", job.log) == ["train.py:2", "train.py:3"]
    assert job.log.endswith("done 49\n")


@pytest.mark.torch
def test_the_watcher_announces_a_forgotten_breakpoint_and_the_job_ends_well(jobs):
    source = """
    dist.init_process_group("gloo")
    for step in range(20):
        dist.breakpoint(rank=1)
    print("done")
    dist.destroy_process_group()
    """
    job = jobs.start(source, options=["--watch", "--hold", "20"])
    job.wait_for_log("PAUSED: rank 1 is paused at a breakpoint (train.py:7)")
    assert "Next: dbgext pdb --job job0 --rank 1" in job.log
    assert job.finish() == 0
    assert [job.log.count(text) for text in ("PAUSED", "skips the breakpoint", "done", "HUNG")] == [1, 1, 2, 0]


@pytest.mark.torch
def test_a_job_whose_all_to_all_is_compiled_or_called_from_native_code(jobs):
    source = """
        from torch.distributed._functional_collectives import all_to_all_single
        dist.init_process_group("gloo")
        def exchange(x):
            dist.all_to_all_single(y := torch.empty(4), x, [2, 2], [2, 2])
            return all_to_all_single(y, [2, 2], [2, 2], dist.group.WORLD) + y
        for function in (exchange, torch.compile(exchange, fullgraph=True, backend="eager")):
            os.write(1, f"{function(torch.arange(4.0) * dist.get_rank()).tolist()}\\n".encode())
        dist.destroy_process_group()
    """
    assert assert_unnoticed(jobs, torch_job(jobs, source)).count("[0.0, 0.0, 0.0, 1.0]") == 2
