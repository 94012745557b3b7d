"""Makes the logs of this folder again, by running jobs of the zoo without dbgext: `pytest tests/logs/make.py`.

truth.json has their model-labelled answers. A rank is a suspect there if its log cannot prove more.
It needs what `make test-launchers` needs, the emulator, and `../shared`. LOGS_TO names another folder to write to,
and RAY_PYTHON a Python that has Ray.
"""

import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from tests.cluster import PORT
from tests.harness import EMULATE, SHARED, TORCHRUN
from tests.launchers.conftest import cluster  # noqa: F401
from tests.launchers.test_schedulers import STORE, slurm  # noqa: F401

pytestmark = pytest.mark.usefixtures("jobs")
FOLDER = Path(os.environ.get("LOGS_TO") or Path(__file__).parent)
RAISES, KILLED, ABSENT = "ended/one_rank_raises", "ended/one_rank_killed", "ended/timeout_after_absence"
FAULTS = {"raises": RAISES, "killed": KILLED, "absent": ABSENT}
# The job, its ranks, and torchrun's options or variables to set.
UNDER_TORCHRUN = {
    **{name: (job, 3, []) for name, job in FAULTS.items()},
    "terminated": ("ended/launcher_terminated", 3, []),
    "tee_raises": (RAISES, 3, ["--tee", "3"]),
    "tee_absent": (ABSENT, 3, ["--tee", "3"]),
    "filtered_absent": (ABSENT, 3, ["--tee", "3", "--role", "rank", "--local-ranks-filter", "0"]),
    "restarts": (RAISES, 3, ["--max-restarts", "1"]),
    "gloo_mismatch": ("op_mismatch", 3, []),
    "checked_mismatch": ("op_mismatch", 3, ["TORCH_DISTRIBUTED_DEBUG=DETAIL"]),
    "gloo_abort": ("shape_mismatch", 4, []),
    "early_exit": ("early_exit_zero", 4, []),
    "finished": ("ended/ends_well", 3, ["LOGLEVEL=INFO", "TORCH_LOGS=torch.distributed.elastic"]),
    "sub_group": ("transitive_tp_dp", 4, []),
    "startup": ("never_reaches_init", 4, []),
    "nccl_absent": ("nccl/watchdog_timeout", 3, []),
    "nccl_mismatch": ("nccl/op_mismatch", 3, []),
    "nccl_sub_group": ("transitive_tp_dp", 4, []),
}
AS_RAY_TRAIN = """
import ray
import ray.train.torch

def train():
    exec(compile({source!r}, {script!r}, "exec"), {{}})

ray.init(num_cpus=4, include_dashboard=False, object_store_memory=100 << 20)
ray.train.torch.TorchTrainer(
    train,
    torch_config=ray.train.torch.TorchConfig(timeout_s=15),
    scaling_config=ray.train.ScalingConfig(num_workers=3),
    run_config=ray.train.RunConfig(storage_path={folder!r}),
).fit()
"""
WRAPPERS = {
    "spawn": """
import os, runpy, torch

def work(rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE="3")
    runpy.run_path(os.path.abspath("train.py"))

if __name__ == "__main__":
    torch.multiprocessing.spawn(work, nprocs=3)
""",
    "lightning": """
import os, runpy, lightning

lightning.Fabric(accelerator="cpu", devices=3, strategy="ddp").launch()
runpy.run_path(os.path.abspath("train.py"))
""",
    "record": """
import os, runpy
from torch.distributed.elastic.multiprocessing.errors import record

record(runpy.run_path)(os.path.abspath("train.py"))
""",
}


def source_of(job, on_gpus=False):
    """With a short timeout for every group, and each line in its place."""
    source = (SHARED / "zoo" / f"{job}.py").read_text()
    timeout = "timeout=__import__('datetime').timedelta(seconds=15)"
    source = re.sub(r'(init_process_group\("\w+"|group_desc="\w+").*', rf"\1, {timeout})", source)
    source = source.replace("4096 if rank == 3 else 2048, 1024", "64 if rank == 3 else 32")  # Small, so gloo aborts.
    if on_gpus:
        source = source.replace('"gloo"', '"nccl"').replace("ones(32)", "ones(32, device=f'cuda:{rank}')")
        source = source.replace("group=dp)", "group=dp); x[0].item()")
    return source


def keep(jobs, text, name):
    for pattern, replacement in {
        re.escape(str(jobs.folder)) + r"|/tmp/pytest-of-\S*|" + re.escape(str(Path.home())): "/home/user",
        r"/[^\s\"'(]*/(?=lib/python3|bin/)": "/opt/venv/",
        r"/tmp/ray\w+": "/tmp/ray",
        rf"\b{re.escape(os.uname().nodename)}\b": "node1",
    }.items():
        text = re.sub(pattern, replacement, text)
    (FOLDER / name).parent.mkdir(parents=True, exist_ok=True)
    (FOLDER / name).write_text(text)


def run(jobs, command, name, env=None):
    job = jobs.spawn(command, env=env)
    job.process.wait(200)
    assert "READY" in job.log or name == "filtered_absent", job.log
    keep(jobs, job.log, f"{name}.log")


def with_rank_from(rank, size, script):
    return ["sh", "-c", f"RANK=${rank} WORLD_SIZE=${size} exec python {script}"]


@pytest.mark.parametrize("name", UNDER_TORCHRUN)
def test_torchrun(name, jobs):
    job, ranks, settings = UNDER_TORCHRUN[name]
    env = dict(each.split("=") for each in settings if "=" in each)
    on_gpus = name.startswith("nccl")
    arguments = [*TORCHRUN[1:], "--nproc-per-node", ranks, *(each for each in settings if "=" not in each)]
    arguments.append(jobs.write(source_of(job, on_gpus)))
    if on_gpus:
        env |= jobs.for_emulator() | {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "2000"}
        env |= {"TORCH_FR_DUMP_TEMP_FILE": str(jobs.folder / "dump_")}
    run(jobs, [*EMULATE, "python", *arguments] if on_gpus else [sys.executable, *arguments], name, env)


@pytest.mark.parametrize("fault", ["raises", "killed"])
@pytest.mark.parametrize("launcher", ["spawn", "lightning", "record", "accelerate"])
def test_other_launchers(launcher, fault, cluster, jobs):  # noqa: F811
    source = source_of(FAULTS[fault])
    script = jobs.write(re.sub(r"dist\.init_process_group.*", "", source) if launcher == "lightning" else source)
    command = {
        "accelerate": ["python", "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", 3],
        "record": [*TORCHRUN, "--nproc-per-node", 3],
    }.get(launcher, ["python"])
    command.append(jobs.write(WRAPPERS[launcher], "main.py") if launcher in WRAPPERS else script)
    run(jobs, cluster.on(1, command), f"{launcher}_{fault}", STORE)


@pytest.mark.parametrize("fault", ["raises", "absent"])
def test_a_file_for_each_rank(fault, jobs):
    options = ["--nproc-per-node", 3, "--redirects", "3", "--log-dir", jobs.folder / "logs"]
    jobs.spawn([*TORCHRUN, *options, jobs.write(source_of(FAULTS[fault]))]).finish()
    (run_folder,) = (jobs.folder / "logs").iterdir()
    for path in run_folder.rglob("*.log"):
        keep(jobs, path.read_text(), f"log_dir_{fault}/{path.relative_to(run_folder)}")


@pytest.mark.parametrize("fault", FAULTS)
def test_a_file_for_each_node(fault, cluster, jobs):  # noqa: F811
    script = jobs.write(source_of(FAULTS[fault]))
    options = ["--nnodes", 2, "--nproc-per-node", 2, "--master-addr", "node1", "--master-port", PORT]
    commands = [cluster.on(node + 1, ["torchrun", *options, "--node-rank", node, script]) for node in (0, 1)]
    for node, job in enumerate([jobs.spawn(each, env={"GLOO_SOCKET_IFNAME": "eth0"}) for each in commands], 1):
        assert job.finish()
        keep(jobs, job.log, f"two_nodes_{fault}/node{node}.log")


@pytest.mark.parametrize("fault", FAULTS)
def test_srun(fault, slurm, jobs):  # noqa: F811
    rank = with_rank_from("SLURM_PROCID", "SLURM_NTASKS", jobs.write(source_of(FAULTS[fault])))
    command = ["srun", "--label", "--kill-on-bad-exit", "--nodes=2", "--ntasks-per-node=2", *rank]
    run(jobs, slurm.on(slurm.login, command), f"srun_{fault}", STORE)


@pytest.mark.parametrize("fault", FAULTS)
def test_srun_starts_torchrun(fault, slurm, jobs):  # noqa: F811
    options = ["--nnodes", 2, "--nproc-per-node", 2, "--rdzv-backend", "c10d", "--rdzv-endpoint", f"node1:{PORT}"]
    command = ["srun", "--label", "--nodes=2", "torchrun", *options, jobs.write(source_of(FAULTS[fault]))]
    run(jobs, slurm.on(slurm.login, command), f"srun_torchrun_{fault}", {"GLOO_SOCKET_IFNAME": "eth0"})


@pytest.mark.parametrize("fault", FAULTS)
def test_mpirun(fault, cluster, jobs):  # noqa: F811
    rank = with_rank_from("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", jobs.write(source_of(FAULTS[fault])))
    command = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--tag-output", "-n", 3, *rank]
    run(jobs, cluster.on(1, command), f"mpirun_{fault}", STORE)


@pytest.mark.parametrize("fault", FAULTS)
def test_ray(fault, cluster, jobs):  # noqa: F811
    source = re.sub(r"dist\.init_process_group.*", "", source_of(FAULTS[fault]))
    driver = AS_RAY_TRAIN.format(source=source, script=str(jobs.write(source)), folder=str(jobs.folder))
    folder = tempfile.mkdtemp(prefix="ray")  # Short: it holds unix sockets.
    variables = {"RAY_TMPDIR": folder, "RAY_USAGE_STATS_ENABLED": "0", "SPT_NOENV": "1", "GLOO_SOCKET_IFNAME": "eth0"}
    variables["HOME"] = folder
    try:
        python = os.environ.get("RAY_PYTHON", "python")
        run(jobs, cluster.on(1, [python, jobs.write(driver, "driver.py")]), f"ray_{fault}", variables)
    finally:
        jobs.kill()
        shutil.rmtree(folder, ignore_errors=True)
