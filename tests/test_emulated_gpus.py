"""Real NCCL jobs on emulated GPUs: one for each thing that a rank must notice there. `test_replays.py` has them all."""

import pytest

from tests.answers import ZOO, answer
from tests.device_stand_ins import Gpus, ras_port
from tests.harness import EMULATE, PREAMBLE, TESTS, cli, line_of
from tests.live_zoo import judge_live

pytestmark = pytest.mark.torch

SLEEPING = {"EMULATOR_SLEEPS": "1"}  # Hosts that spin would starve the tests beside these.
MECHANISMS = {
    "nccl/uneven_batches": "the call of backward",
    "nccl/all_to_all_wrong_splits": "splits",
    "nccl/cpu_tensor_on_one_rank": "a counter for each backend",
    "nccl_faults/split_skipped": "split_group",
    "nccl_faults/late_non_member": "who a split needs",
    "nccl_faults/pipeline_first_send": "transfers that are connecting",
    "nccl_faults/new_backend_mismatch": "the hook for nccl2",
    "nccl/host_straggler": "where a host's time goes",
}
ON_A_GPU = """
import ctypes, queue
rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
x = torch.ones(8, device="cuda")
dist.all_reduce(x)
"""


@pytest.mark.parametrize("name", MECHANISMS)
def test_a_live_job_gets_its_verdict(name, jobs, monkeypatch):
    monkeypatch.setenv("EMULATOR_SLEEPS", "1")
    judge_live(ZOO[name], ZOO[name].start(jobs))


def test_the_option_for_timing_finds_a_stuck_kernel(jobs):
    script = TESTS / "nccl/kernel_never_ends.py"
    verdict = jobs.start(script, 3, options=["--gpu-timing"], env=SLEEPING, emulated=True).wait_until_hung()
    assert (verdict.culprits, verdict.cause) == ([1], "device")


def test_a_host_that_passes_through_its_waits_is_healthy_and_one_that_stays_is_not(jobs):
    source = """
print("READY", flush=True)
while True:
    torch.cuda._sleep(10**13 if os.path.exists("stall") else 10**8)
    if x[0] < 0:
        break
"""
    job = jobs.start(ON_A_GPU + source, 2, env=SLEEPING, emulated=True).wait_for_log("READY")
    verdicts = job.verdict_when(lambda verdict: "no rank has communicated" in verdict.summary)
    assert {verdict.state for verdict in verdicts} == {"healthy"}
    (jobs.folder / "stall").touch()
    assert job.verdict_when(lambda verdict: verdict.state != "healthy")[-1].state == "unknown"


def test_ras_and_nvml_name_the_rank_that_all_others_wait_for_with_the_gil(jobs):
    source = """
while not os.path.exists("go"):
    time.sleep(0.05)
if rank == 1:
    queue.Queue().get()  # blocked
dist.all_reduce(x)
unnamed_call = ctypes.PyDLL(None).cudaDeviceSynchronize
unnamed_call()
"""
    with ras_port() as ras:
        gpus = Gpus(jobs.folder / "gpus", 4)
        job = jobs.start(ON_A_GPU + source, 4, env=SLEEPING | gpus.environment | ras.environment, emulated=True)
        gpus.wait_until_watched()
        (jobs.folder / "go").touch()
        without = job.verdict_when(lambda verdict: verdict.suspects == [1])[-1]
        assert (without.state, without.culprits) == ("unknown", [])
        ras.replay("json", job.connect().ranks().df["pid"].tolist())
        gpus.set(1, utilisation=0)
        verdict = job.verdict_when(lambda verdict: verdict.state == "hung" and "idle" in str(verdict))[-1]
    assert (verdict.culprits, verdict.cause) == ([1], "absent")
    assert verdict.where[0]["line"] == line_of(job.script, "# blocked")
    assert "NCCL counts 100 launches on rank 1" in str(verdict)


def test_attach_sees_a_hang_at_item(jobs):
    source = """
print("READY", flush=True)
while not (rank == 2 and os.path.exists("stall")):
    time.sleep(0.05)
    dist.all_reduce(x, op=dist.ReduceOp.MAX)
    x[0].item()
queue.Queue().get()
"""
    command = [*EMULATE, "python", "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command += ["--nproc-per-node", 3, jobs.write(PREAMBLE + ON_A_GPU + source)]
    job = jobs.spawn(command, env=jobs.for_emulator() | SLEEPING, name="found").wait_for_log("READY", 3)
    pids = [process.pid for process in jobs.processes() if process.ppid() == job.process.pid]
    assert cli("attach", "--name", "found", *pids, env={"TEST_OWNER": str(jobs.folder)}).returncode == 0
    assert not any(verdict.culprits for verdict in job.verdict_when(lambda verdict: verdict.state == "healthy"))
    (jobs.folder / "stall").touch()
    verdict = job.verdict_when(lambda verdict: verdict.state == "hung")[-1]
    assert answer(verdict) == {"state": "hung", "culprits": [2], "cause": "absent"}


@pytest.mark.parametrize("backend", ["nccl", "nccl2"])
def test_the_job_does_not_notice_what_is_watched_on_a_gpu(backend, jobs):
    source = f"""
import traceback, weakref
rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("{backend}", device_id=torch.device("cuda", rank))
part = dist.split_group(split_ranks=[[0, 1]])
x = torch.arange(4.0).cuda() if rank else torch.full([4], 7.0).cuda()
dist.all_to_all_single(y := torch.empty_like(x), x, [2, 2], [2, 2], group=part)
try:
    torch.ones(2, device="cuda", requires_grad=True).backward()
except RuntimeError as error:
    frames = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
time.sleep(1.2)  # For heartbeats.
gone = weakref.ref(part)
dist.destroy_process_group(part)
del part
os.write(1, f"RESULT {{rank}} {{y.tolist()}} {{frames}} {{gone()}}\\n".encode())
dist.destroy_process_group()
"""
    watched = jobs.start(source, 2, env=SLEEPING, emulated=True)
    command = [*EMULATE, "python", TESTS / "fork_launcher.py", 2, watched.script]
    plain = jobs.spawn(command, env=jobs.for_emulator() | SLEEPING)
    assert (plain.finish(), watched.finish()) == (0, 0), watched.log
    results = [sorted(line for line in job.log.splitlines() if line.startswith("RESULT")) for job in (plain, watched)]
    assert results[0] == results[1]
    assert results[0][0].startswith("RESULT 0 [7.0, 7.0, 0.0, 1.0]")
    assert "dbgext" not in watched.log
