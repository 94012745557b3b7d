"""Ranks that disagree on how to start, `env` and `store`, and the launchers that come with torch."""

import sys

import pytest

import dbgext
from tests.harness import DBGEXT, PREAMBLE, TESTS, TORCHRUN, wait_for

pytestmark = pytest.mark.torch

INIT = "print('READY', flush=True)\ndist.init_process_group(os.environ.get('BACKEND', 'gloo'))\ndist.barrier()\n"


def start_with(jobs, change, nproc=3):
    """Rank 2 changes its own variables, as its launcher might have."""
    job = jobs.start(f"if os.environ['RANK'] == '2': {change}\n{INIT}", nproc)
    job.wait_for_log("READY", nproc)
    wait_for(lambda: len(dbgext.jobs().df), "the job to register")
    return job


@pytest.mark.parametrize(
    ("change", "culprits", "says"),
    [
        ("os.environ['WORLD_SIZE'] = '4'", [2], "WORLD_SIZE differs: it is 4 on rank 2, and 3 on ranks 0-1"),
        ("os.environ['MASTER_PORT'] = '9'", [2], "MASTER_PORT differs: it is 9 on rank 2, and "),
        ("os.environ['MASTER_ADDR'] = '::ffff:127.0.0.1%nowhere'", [2], "MASTER_ADDR differs"),
        (
            "os.environ['BACKEND'] = 'cuda:gloo'",
            [2],
            "the backend differs: it is cuda:gloo on rank 2, and gloo on ranks 0-1",
        ),
        (
            "os.environ['RANK'] = '1'; dist.distributed_c10d.ProcessGroupGloo = lambda *_, **__: time.sleep(3600)",
            [1],
            "RANK 1 is used more than once, and no process is rank 2",
        ),
    ],
    ids=["world size", "port", "address", "backend", "rank twice"],
)
def test_ranks_that_differ(change, culprits, says, jobs):
    verdict = start_with(jobs, change).verdict_when(lambda verdict: says in verdict.summary)[-1]
    assert (verdict.state, verdict.cause, verdict.culprits) == ("hung", "startup", culprits)


def test_a_rank_that_is_never_started_and_a_store_that_is_only_read(jobs):
    job = jobs.start("os.environ['WORLD_SIZE'] = '3'\n" + INIT, 2)
    verdict = job.wait_until_hung()
    assert (verdict.cause, verdict.culprits) == ("startup", [2])
    port = job.connect().eval("os.environ['MASTER_PORT']").df["value"][0]
    for target in (job.name, f"127.0.0.1:{port}") * 2:
        store = dbgext.connect(target).store()
        assert str(store).startswith("Joined: ranks 0-1. Not joined: rank 2.")
        assert store.df.set_index("key")["value"]["init/"] == "2"  # The workers that rank 0 has counted.
    assert list(job.connect().store(filter="cpu").df["value"].str.contains("at 127.0.0.1 port")) == [True]


def test_env_shows_what_differs_first_and_no_secret(jobs):
    secrets = "os.environ.update(NCCL_AUTH_TOKEN='hunter2', TORCH_URL='https://me:hunter2@x/y', OTHER='hunter2')\n"
    source = (
        secrets
        + "if os.environ['RANK'] == '1': os.environ['NCCL_DEBUG'] = 'INFO'\n"
        + INIT
        + "print('UP')\ntime.sleep(3600)"
    )
    job = jobs.start(source, 3).wait_for_log("UP", 3).connect()
    env = job.env()
    assert str(env).startswith("The ranks differ in NCCL_DEBUG.")
    assert env.df.head(3)["value"].tolist() == ["(unset)", "INFO", "(unset)"]
    assert {"torch", "python", "interfaces", "devices", "script hash", "MASTER_PORT", "backend"} <= set(env.df["name"])
    assert "hunter2" not in env.to_json()
    assert "python" in str(job.env(show_all=True))
    assert str(net := job.net()).startswith("The job has one host.")
    assert net.figure.data[0].text[0][-1] == "ok"


def test_torchrun_on_two_nodes_without_a_name(jobs):
    options = ["--nnodes", 2, "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", jobs.port()]
    module = [*DBGEXT, "run", "--", sys.executable, "-m"]
    script = TESTS / "zoo/op_mismatch.py"
    jobs.spawn([*module, "torch.distributed.run", *options, "--node-rank", 0, script])
    second = jobs.spawn([*module, "torch.distributed.launch", "--use-env", *options, "--node-rank", 1, script])
    assert second.wait_until_hung().culprits == [2]


def test_after_an_elastic_restart_only_the_new_attempt_shows(jobs):
    source = "if os.environ['TORCHELASTIC_RESTART_COUNT'] == '0': sys.exit(1)\nprint('READY')\ntime.sleep(3600)"
    script = jobs.write("import os, sys, time\n" + source)
    job = jobs.spawn([*DBGEXT, "run", "--", *TORCHRUN, "--max-restarts", 1, "--nproc-per-node", 2, script])
    job.wait_for_log("READY", 2)
    wait_for(lambda: dbgext.jobs().df[["ranks", "attempt"]].to_numpy().tolist() == [[2, "1"]], "the second attempt")
    assert list(job.connect().ranks().df["state"]) == ["running"] * 2


def test_a_rank_that_trains_on_a_thread_of_a_framework(jobs):
    (framework := jobs.folder / "site-packages").mkdir()
    jobs.write(
        PREAMBLE
        + "def train():\n    dist.init_process_group('gloo'); secret = 5\n"
        + "    print('READY')\n    time.sleep(3600) if dist.get_rank() else dist.barrier()",
        "mine.py",
    )
    jobs.write("import threading, mine\nthreading.Thread(target=mine.train).start()", "site-packages/worker.py")
    port = str(jobs.port())
    for rank in "01":
        variables = {
            "RANK": rank,
            "WORLD_SIZE": "2",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
            "PYTHONPATH": str(jobs.folder),
        }
        job = jobs.spawn([*DBGEXT, "run", "--name", "J", "--", sys.executable, framework / "worker.py"], env=variables)
    assert [(place["rank"], place["function"]) for place in job.wait_until_hung().where] == [(1, "train")]
    assert "\n5" in str(job.connect().pdb(1, command="p secret"))
