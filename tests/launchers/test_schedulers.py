"""Slurm and Open MPI, over two hosts."""

import os
import shlex
import subprocess

import pytest

from tests.cluster import PORT
from tests.harness import PREAMBLE, need_program, wait_for
from tests.launchers.checks import check_hang

HANG = """
dist.all_reduce(torch.ones(4))
print("READY", flush=True)
if dist.get_rank() == 2:
    time.sleep(3600)  # culprit
dist.all_reduce(torch.ones(4))
"""
HOSTS = ["node1", "node1", "node2", "node2"]
STORE = {"MASTER_ADDR": "node1", "MASTER_PORT": str(PORT), "GLOO_SOCKET_IFNAME": "eth0"}
SLURM_CONF = """
ClusterName=test
SlurmctldHost=node3
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
MpiDefault=none
NodeName=node[1-2] CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def script_for(jobs, rank, world_size):
    init = (
        f"dist.init_process_group('gloo', rank=int(os.environ[{rank!r}]), world_size=int(os.environ[{world_size!r}]))"
    )
    return jobs.write(PREAMBLE + init + HANG)


@pytest.fixture
def slurm(cluster, jobs, monkeypatch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")  # Short: it holds unix sockets.
    (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # v2 would ask systemd for a scope.
    (folder / "munge.key").write_bytes(os.urandom(128))
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
    options = [f"--{option}={folder}/munge.{suffix}" for option, suffix in files.items()]
    daemons = [jobs.spawn(cluster.on(cluster.login, [need_program("munged"), "--foreground", "--force", *options]))]
    wait_for((folder / "munge.socket").exists, lambda: f"munged:\n{daemons[0].log}")
    for number, name in ((cluster.login, "slurmctld"), (1, "slurmd"), (2, "slurmd")):
        daemons.append(jobs.spawn(cluster.on(number, [need_program(name), "-D"])))

    def states():
        command = cluster.on(cluster.login, ["sinfo", "--noheader", "--Node", "--format=%t"])
        return subprocess.run(command, capture_output=True, text=True).stdout.split()

    wait_for(lambda: states() == ["idle"] * 2, lambda: "idle nodes:\n" + "\n".join(each.log for each in daemons), 40)
    return cluster


def test_srun_starts_each_rank(slurm, jobs):
    script = script_for(jobs, "SLURM_PROCID", "SLURM_NTASKS")
    command = ["srun", "--nodes=2", "--ntasks-per-node=2", "dbgext", "run", "--", "python", script]
    job = jobs.spawn(slurm.on(slurm.login, command), env=STORE)
    check_hang(slurm, job, script, 2, HOSTS)
    assert len(slurm.json("ranks", "--job", "node[1-2]")["rows"]) == 4
    subprocess.run(slurm.on(slurm.login, ["scancel", "--user=root"]), check=True)
    job.finish()
    wait_for(lambda: not jobs.sidecars(), "the sidecars to end with the job")
    assert slurm.json("jobs")["rows"] == []
    verdict = slurm.json("diagnose")
    assert (verdict["state"], verdict["culprits"]) == ("hung", [2])
    assert "ended from outside" in verdict["summary"] or "killed from outside" in verdict["summary"]


def test_the_verdict_on_a_failure_reaches_slurms_output(slurm, jobs):
    script = script_for(jobs, "SLURM_PROCID", "SLURM_NTASKS")
    script.write_text(script.read_text().replace("time.sleep(3600)", "{}['missing']"))
    command = ["srun", "--nodes=2", "--ntasks-per-node=2", "dbgext", "run", "--", "python", script]
    job = jobs.spawn(slurm.on(slurm.login, command), env=STORE)
    assert job.finish() == 1
    assert job.log.count("dbgext: FAILED: rank 2 raised KeyError") == 1, job.log
    assert slurm.json("diagnose")["culprits"] == [2]


def test_a_batch_script_starts_torchrun_on_each_node(slurm, jobs):
    script = script_for(jobs, "RANK", "WORLD_SIZE")
    torchrun = f"torchrun --nnodes 2 --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint node1:{PORT}"
    batch = jobs.write(f"#!/bin/sh\ndbgext run -- srun {torchrun} --rdzv-id $SLURM_JOB_ID {script}\n", "job.sh")
    command = ["sbatch", "--wait", "--nodes=2", "--ntasks-per-node=1", f"--output={jobs.folder}/slurm.out", batch]
    job = jobs.spawn(slurm.on(slurm.login, command), env={"GLOO_SOCKET_IFNAME": "eth0"})
    (job_output := jobs.folder / "slurm.out").touch()
    job.log_path = job_output
    check_hang(slurm, job, script, 2, HOSTS)


def test_mpirun(cluster, jobs):
    script = script_for(jobs, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
    # In place of ssh: its first argument is the host, and the rest a shell command.
    enter = shlex.join(cluster.on(2, ["sh", "-c", "eval $REMOTE"]))
    remote_shell = jobs.write(f'#!/bin/sh\nshift\nREMOTE="$*" exec {enter}\n', "remote-shell")
    remote_shell.chmod(0o755)
    mpirun = [need_program("mpirun"), "--allow-run-as-root", "--bind-to", "none", "--host", "node1:2,node2:2"]
    command = [*mpirun, "--mca", "plm_rsh_agent", remote_shell, "dbgext", "run", "--", "python", script]
    check_hang(cluster, jobs.spawn(cluster.on(1, command), env=STORE), script, 2, HOSTS)
