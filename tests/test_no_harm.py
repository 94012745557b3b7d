"""Whatever goes wrong, the job goes on with one warning at most, ends in its own way, and leaves nothing behind."""

import os
import shutil
import signal
import socket
import struct
import sys

import psutil
import pytest

import dbgext
from dbgext.protocol.registry import Registry
from dbgext.protocol.secret import load_secret
from tests.harness import DBGEXT, TORCHRUN, cli, line_of, need, need_program, wait_for
from tests.test_run import ONE_RANK, other_pythons
from tests.test_trust import signed

STATUS = 7
TOKEN = {"DBGEXT_TOKEN": "a token for this test's job"}
# Most of these ranks need no torch: the agent starts before it is imported.
WORK = """
import os, signal, sys, time
def work():
    print("READY", flush=True)
    while not os.path.exists("finish"):
        time.sleep(0.01)
"""
PLAIN = f"work()\nsys.exit({STATUS})"


def start(jobs, source=PLAIN, before=(), env=(), python=sys.executable):
    command = [*before, *DBGEXT, "run", "--name", "one", "--", python, jobs.write(WORK + source)]
    return jobs.spawn(command, env=ONE_RANK | dict(env), name="one").wait_for_log("READY")


def served(job):
    def answer():
        return len(dbgext.jobs().df) and not job.connect().stacks(ranks=0).failures

    wait_for(answer, "the rank to answer")
    return job


def ends_well(jobs, job, warnings=0, status=STATUS):
    (jobs.folder / "finish").touch()
    assert job.finish() == status, job.log
    assert job.log.count("cannot be fully debugged") == warnings, job.log
    assert "Traceback" not in job.log
    jobs.wait_until_gone()
    assert {path.suffix for path in jobs.registry.rglob("*") if not path.is_dir()} <= {"", ".jsonl", ".gz"}


def in_namespace(kind, setup):
    need(os.geteuid() == 0, "root, for namespaces")
    return [need_program("unshare"), f"--{kind}", "sh", "-c", f'{setup} && exec "$@"', "sh"]


def test_a_sidecar_that_is_killed_again_and_again_is_given_up(jobs):
    job = served(start(jobs))

    def kill_the_next():
        for sidecar in jobs.sidecars():
            if sidecar.ppid() != job.process.pid:
                sidecar.kill()
        return "keeps ending" in job.log

    wait_for(kill_the_next, "the warning")
    ends_well(jobs, job, warnings=1)


@pytest.mark.torch
def test_stopped_sidecars_hold_up_neither_training_nor_the_exit(jobs):
    source = """
    dist.init_process_group("gloo")
    print("READY", flush=True)
    while not os.path.exists("stopped"):
        time.sleep(0.01)
    for step in range(2500):
        dist.broadcast(torch.ones(1), 0)
    dist.new_group([0, 1])
    dist.destroy_process_group()
    sys.exit(7)
    """
    job = jobs.start(source).wait_for_log("READY", 2)
    for sidecar in (sidecars := jobs.sidecars()):
        sidecar.suspend()
    (jobs.folder / "stopped").touch()
    try:
        assert job.finish() == STATUS
    finally:
        for sidecar in sidecars:
            sidecar.resume()
    ends_well(jobs, job)


def test_clients_that_die_mid_request_leave_nothing_in_rank_or_sidecar(jobs):
    job = served(start(jobs))
    watched = [psutil.Process(job.process.pid), *jobs.sidecars()]

    def usage():
        return [sum(each.num_threads() for each in watched), sum(each.num_fds() for each in watched)]

    before, process = usage(), Registry(jobs.registry).processes("one")[0]
    body = b'{"expression": "time.sleep(0.2) or \'x\' * 10000", "user": "test"}'
    for sent in [None, -5, 40] * 8:
        with socket.create_connection(("127.0.0.1", process.port)) as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", sent == 40, 0))
            connection.sendall(signed(process, load_secret(jobs.registry), "/handler/eval", body)[:sent])
    job.wait_for_log("evaluates an expression", 8)
    wait_for(
        lambda: all(now <= then for now, then in zip(usage(), before, strict=True)), lambda: f"{usage()}, {before}"
    )
    ends_well(jobs, served(job))


@pytest.mark.parametrize("with_token", [False, True], ids=["key", "token"])
@pytest.mark.parametrize(
    ("options", "fill"), [("ro", "true"), ("size=4k", "head -c 4096 /dev/zero > registry/filler")], ids=["ro", "full"]
)
def test_a_registry_that_cannot_be_written(options, fill, with_token, jobs):
    jobs.registry.mkdir()
    mounted = in_namespace("mount", f"mount -t tmpfs -o {options} none registry && {fill}")
    job = start(jobs, before=mounted, env=TOKEN if with_token else {})
    job.wait_for_log("--job" if with_token else "Set DBGEXT_DIR")
    if with_token:  # As in a container whose root is read-only: the job can still be found by its address.
        (listener,) = [each for each in jobs.sidecars()[0].net_connections() if each.status == "LISTEN"]
        assert "work" in cli("stacks", "--job", f"127.0.0.1:{listener.laddr.port}", env=TOKEN).stdout
    ends_well(jobs, job, warnings=1)


def test_a_registry_that_is_deleted_stays_deleted(jobs):
    job = served(start(jobs))
    shutil.rmtree(jobs.registry)
    ends_well(jobs, job)
    assert not jobs.registry.exists()


@pytest.mark.parametrize(("spare", "warnings"), [(1, 0), (0, 1)], ids=["only the usual ones", "all"])
def test_ports_that_are_taken(spare, warnings, jobs):
    ports = f"ip link set lo up && echo 9770 {9771 + 2 * spare} > /proc/sys/net/ipv4/ip_local_port_range"
    hog = """
import os, socket, sys
taken = [socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True) for port in range(9740, 9772)]
for each in taken:
    each.set_inheritable(True)
os.execv(sys.argv[1], sys.argv[1:])
"""
    job = start(jobs, before=[*in_namespace("net", ports), sys.executable, "-c", hog])
    if warnings:
        job.wait_for_log("cannot listen")
    else:
        assert wait_for(lambda: Registry(jobs.registry).processes("one"), "the rank to register")[0].port > 9771
    ends_well(jobs, job, warnings)


@pytest.mark.parametrize("python", list(other_pythons()))
def test_forks_that_exit_and_one_that_outlives_the_rank(python, jobs):
    source = f"""
import warnings
warnings.simplefilter("ignore", DeprecationWarning)
for leave in (sys.exit, os._exit):
    if (child := os.fork()) == 0:
        leave(3)
    assert os.wait() == (child, 3 << 8)
try:
    os.wait()
except ChildProcessError:
    if os.fork() == 0:
        while not os.path.exists("orphan"):
            time.sleep(0.01)
        sys.exit()
    work()
    sys.exit({STATUS})
"""
    job = served(start(jobs, source, python=python))
    assert list(job.connect().ranks().df["pid"]) == [job.process.pid]
    (jobs.folder / "finish").touch()
    wait_for(lambda: not jobs.sidecars(), "the sidecar to end with the rank, and not with its child")
    (jobs.folder / "orphan").touch()
    ends_well(jobs, job)


@pytest.mark.parametrize("delay", ["", "work(); os.remove('finish')"], ids=["at once", "later"])
def test_exec_leaves_one_sidecar_and_one_job(delay, jobs):
    second = jobs.write(WORK + "print('SECOND')\n" + PLAIN, "second.py")
    first = jobs.write(WORK + f"{delay}\nos.execv(sys.executable, [sys.executable, {str(second)!r}])", "first.py")
    job = jobs.spawn([*DBGEXT, "run", "--", sys.executable, first], env=ONE_RANK)
    if delay:
        served(job.wait_for_log("READY"))
        (jobs.folder / "finish").touch()
    job.wait_for_log("SECOND")
    wait_for(lambda: list(dbgext.jobs().df["script"]) == ["second.py"] and len(jobs.sidecars()) == 1, "one of each")
    assert list(job.connect().ranks().df["state"]) == ["running"]
    ends_well(jobs, job)


def test_a_job_that_closes_all_descriptors_keeps_the_files_that_take_their_numbers(jobs):
    source = f"""
work(); os.remove("finish")
os.closerange(3, 100)
import socket
pairs = [socket.socketpair() for _ in range(5)]
print("CLOSED", flush=True)
work()
for one, other in pairs:
    one.send(b"1"), other.send(b"2")
    assert (one.recv(99), other.recv(99)) == (b"2", b"1")
sys.exit({STATUS})
"""
    job = served(start(jobs, source))
    (jobs.folder / "finish").touch()
    job.wait_for_log("CLOSED")
    wait_for(lambda: len(jobs.sidecars()) == 2, "a new sidecar")
    ends_well(jobs, served(job))


def test_os_exit(jobs):
    ends_well(jobs, served(start(jobs, f"work()\nos._exit({STATUS})")))
    assert list(dbgext.connect("one").ranks().df["state"]) == ["exited"]


@pytest.mark.parametrize("python", list(other_pythons()))
def test_the_jobs_signal_handlers_tracer_and_profiler_outlast_every_verb(python, jobs):
    source = f"""
seen, counts = [], {{"trace": 0, "profile": 0}}
def handler(number, frame): seen.append(number)
def tracer(frame, event, argument): counts["trace"] += 1
def profiler(frame, event, argument): counts["profile"] += 1
numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGALRM, signal.SIGPIPE, signal.SIGCHLD]
for number in numbers:
    signal.signal(number, handler)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
sys.settrace(tracer), sys.setprofile(profiler)
work()
assert (sys.gettrace(), sys.getprofile()) == (tracer, profiler)
assert all(signal.getsignal(number) is handler for number in numbers)
assert seen == [signal.SIGUSR1], seen
assert signal.sigtimedwait([signal.SIGHUP], 0)
sys.exit({STATUS})
"""
    job = served(start(jobs, source, python=python))
    job.process.send_signal(signal.SIGUSR1), job.process.send_signal(signal.SIGHUP)
    connected = job.connect()
    connected.stacks(locals=True), connected.stacks(native=True), connected.sample(duration=0.2), connected.env()
    assert "work" in str(connected.pdb(0, command=["next", "step", "where"]))
    counted = connected.eval("counts['trace']").df["value"][0]
    wait_for(lambda: connected.eval("counts['trace']").df["value"][0] > counted, "the job's tracer to be called again")
    ends_well(jobs, job)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_every_process_lets_the_job_finish_its_checkpoint(number, jobs):
    """As a terminal does on Ctrl-C, and a scheduler before it ends a job."""
    source = f"signal.signal({int(number)}, lambda *_: print('SAVING', flush=True))\n{PLAIN}"
    job = served(start(jobs, source))
    for process in jobs.processes():
        process.send_signal(number)
    ends_well(jobs, served(job.wait_for_log("SAVING")))


@pytest.mark.torch
def test_elastic_restarts_and_ctrl_c_under_torchrun(jobs):
    source = "os.environ['TORCHELASTIC_RESTART_COUNT'] < '2' and os._exit(1)\nsignal.signal(2, signal.SIG_DFL)\nwork()"
    command = [*DBGEXT, "run", "--", *TORCHRUN, "--max-restarts", 2, "--nproc-per-node", 2, jobs.write(WORK + source)]
    job = jobs.spawn(command, start_new_session=True).wait_for_log("READY", 2)
    wait_for(lambda: len(jobs.sidecars()) == 2 and list(dbgext.jobs().df["attempt"]) == ["2"], "the last attempt alone")
    os.killpg(job.process.pid, signal.SIGINT)
    assert job.finish() == 1  # torchrun's own status after a signal.
    jobs.wait_until_gone()
    assert "cannot be fully debugged" not in job.log
    assert dbgext.connect(dbgext.jobs(ended=True).df["name"][0]).diagnose().cause == "terminated"


def test_sigkill_amid_a_console_and_a_sample_leaves_nothing(jobs):
    job = jobs.spawn(
        [*DBGEXT, "run", "--", sys.executable, jobs.write(WORK + PLAIN)],
        env=ONE_RANK | {"TMPDIR": str(scratch := jobs.folder / "tmp")},
    )
    scratch.mkdir()
    served(job.wait_for_log("READY"))
    jobs.spawn([*DBGEXT, "sample", "--duration", 60])
    wait_for(lambda: any(process.name() == "py-spy" for process in jobs.processes()), "py-spy to start")
    console = job.connect().console(0)
    job.process.kill()
    console.close()
    ends_well(jobs, job, status=-signal.SIGKILL)
    assert list(scratch.iterdir()) == []


@pytest.mark.torch
def test_sigkill_while_a_trace_is_written_leaves_no_file(jobs):
    (scratch := jobs.folder / "tmp").mkdir()
    source = """
    def export_slowly(self, path):
        open(path, "w").close()
        print("WRITING", flush=True)
        time.sleep(3600)

    torch.autograd.profiler.profile.export_chrome_trace = export_slowly
    dist.init_process_group("gloo")
    print("READY", flush=True)
    while True:
        time.sleep(0.01)
    """
    job = jobs.start(source, 1, env={"TMPDIR": str(scratch)}).wait_for_log("READY")
    jobs.spawn([*DBGEXT, "profile", "--duration", 0.1])
    job.wait_for_log("WRITING").connect().ranks()
    assert list(scratch.glob("dbgext-*/*"))
    jobs.kill()
    jobs.wait_until_gone()
    assert list(scratch.glob("dbgext-*")) == []


def test_a_generator_that_one_console_stepped_through_does_not_derail_the_next(jobs):
    source = f"""
def batches():
    while not os.path.exists("finish"):
        yield time.sleep(0.01)
print("READY", flush=True)
for batch in batches():
    mark = 1
    while os.path.exists("wait"): time.sleep(0.01)
sys.exit({STATUS})
"""
    job = served(start(jobs, source))
    inside, loop, body = (line_of(jobs.folder / "train.py", text) for text in ("yield", "for batch", "mark ="))
    with job.connect().console(0) as pdb:
        for command in (f"tbreak {inside}", "continue", f"tbreak {body}", "continue"):
            pdb.run(command, timeout=20)
        (jobs.folder / "wait").touch()  # The generator sleeps on until the next console traces.
    with job.connect().console(0) as pdb:
        (jobs.folder / "wait").unlink()
        pdb.run(f"tbreak {loop}"), pdb.run("continue", timeout=20)
        assert "-> mark = 1" in pdb.run("next", timeout=20)
    ends_well(jobs, job)
