"""A DDP job and an FSDP2 job, each under 10,000 mixed requests from three clients, against the same run without dbgext.

`watch` and `dashboard` run beside them. The losses must agree bit for bit. Memory, threads and descriptors are
read after each fifth of the requests; the first fifth is the warm-up, in which each verb loads what it needs.

Both run under `--numerics`. Then each of the training modes does, for 2,000 steps with the real compiler.
"""

import multiprocessing
import os
import random
import sys
import time
from collections import Counter

import psutil

import dbgext
from benchmarks.timing import conclude, report, scratch_jobs
from dbgext.protocol.secret import state_folder
from tests.harness import DBGEXT, TESTS, TORCHRUN
from tests.modes import differences_by_mode

REQUESTS = int(os.environ.get("REQUESTS", "10000"))
CLIENTS, PHASES = 3, 5
PHASE_LIMIT_S = 900  # A client that hangs is a failure too.
FLAT_MB = 5
MODE_STEPS = 2000
# A verb's share of the mix, and a call of it. The slow verbs are rare, and still come dozens of times.
VERBS = {
    "ranks": (200, lambda job, _: job.ranks()),
    "stacks": (150, lambda job, _: job.stacks()),
    "stacks --locals --all-threads": (60, lambda job, _: job.stacks(locals=True, all_threads=True)),
    "stacks --native": (4, lambda job, _: job.stacks(native=True)),
    "stacks --children": (6, lambda job, _: job.stacks(children=True)),
    "eval": (280, lambda job, _: job.eval("[step, batch, next(model.parameters())]", frame="train")),
    "call": (150, lambda job, _: job.call("progress")),
    "env": (60, lambda job, _: job.env()),
    "store": (20, lambda job, _: job.store()),
    "net": (20, lambda job, _: job.net()),
    "counters": (15, lambda job, _: job.counters(interval=0.01)),
    "collectives": (10, lambda job, _: job.collectives()),
    "heatmap": (3, lambda job, _: job.heatmap()),
    "diagnose": (6, lambda job, _: job.diagnose()),
    "history": (20, lambda job, _: job.history()),
    "compare": (8, lambda job, _: job.compare("[model, optimizer]", frame="train")),
    "save": (3, lambda job, _: job.save(state_folder().with_name(f"{os.getpid()}.zip"))),
    "pdb": (8, lambda job, rank: job.pdb(rank, command=["where", "next", "p 1", "step", "up"])),
    "profile": (4, lambda job, rank: job.profile(duration=0.2, shapes=bool(rank))),
    "sample": (4, lambda job, _: job.sample(duration=0.2)),
}
_TAKEN = ("is still running", "has had a console")  # One at a time, by design.


def client(seed, count):
    job, dice, outcomes = dbgext.connect(timeout=60), random.Random(seed), Counter()
    for verb in dice.choices(list(VERBS), [share for share, _ in VERBS.values()], k=count):
        try:
            result = VERBS[verb][1](job, dice.randrange(2))
            problem = next(iter(result.failures.values()), "")
            if getattr(result, "state", "") in ("hung", "diverged"):
                problem = result.summary
        except dbgext.DbgextError as error:
            problem = str(error)
        outcomes[verb, "taken" if any(sign in problem for sign in _TAKEN) else problem[:200] or "ok"] += 1
    return outcomes


def usage(processes):
    """The least over two seconds, since DataLoader batches and ending requests come and go."""
    samples = []
    for _ in range(20):
        samples.append([(each.memory_info().rss / 1e6, each.num_threads(), each.num_fds()) for each in processes])
        time.sleep(0.1)
    return [max(min(sample[index][kind] for sample in samples) for index in range(len(processes))) for kind in range(3)]


def losses(jobs, run):
    return [(jobs.folder / f"{run}{rank}").read_text().split() for rank in range(2)]


def soak(kind):
    script, outcomes, series = TESTS / "slow/seeded_training.py", Counter(), {"rank": [], "sidecar": []}
    with scratch_jobs() as jobs, multiprocessing.get_context("spawn").Pool(CLIENTS) as pool:
        job = jobs.start(script, torchrun=True, options=["--numerics"], arguments=[kind, "watched", 0])
        job.wait_for_log("READY", 2, timeout=600)
        parts = {"rank": [psutil.Process(pid) for pid in job.connect().ranks().df["pid"]], "sidecar": jobs.sidecars()}
        followers = [jobs.spawn([*DBGEXT, *words]) for words in (["watch"], ["dashboard", "--interval", 30])]
        for phase in range(PHASES):
            shares = [(phase * CLIENTS + n, -(-REQUESTS // (PHASES * CLIENTS))) for n in range(CLIENTS)]
            outcomes += sum(pool.starmap_async(client, shares).get(PHASE_LIMIT_S), Counter())
            assert all(each.is_running() for each in parts["rank"]), job.log[-8000:]
            for part, processes in parts.items():
                series[part].append(usage(processes))
            print(f"{kind}: {outcomes.total()} requests", file=sys.stderr, flush=True)
        assert followers[0].process.poll() is None, followers[0].log
        (jobs.folder / "finish").touch()
        assert job.finish() == 0, job.log[-5000:]
        assert "cannot be fully debugged" not in job.log
        watched = losses(jobs, "watched")
        bare = jobs.spawn([*TORCHRUN, "--nproc-per-node", 2, script, kind, "bare", len(watched[0])])
        assert bare.process.wait() == 0, bare.log
        same = watched == losses(jobs, "bare")

    figure = f"{'identical' if same else 'DIFFERENT'} over {len(watched[0])} steps, {len(set(watched[0]))} distinct"
    report(f"{kind}: losses", figure, "identical", same)
    taken = sum(count for (_, outcome), count in outcomes.items() if outcome == "taken")
    failed = {key: count for key, count in outcomes.items() if key[1] not in ("ok", "taken")}
    figure = f"{sum(failed.values())} of {outcomes.total()}; {taken} found a console or profiler in use"
    report(f"{kind}: failed requests", figure, "none", not failed)
    for (verb, problem), count in failed.items():
        print(f"  {count}× {verb}: {problem}")
    for part, readings in series.items():
        for index, (what, slack) in enumerate((("MB", FLAT_MB), ("threads", 0), ("descriptors", 0))):
            values = [reading[index] for reading in readings]
            is_flat = values[-1] <= values[0] + slack
            report(f"{kind}: {part}'s {what}", " ".join(f"{value:.0f}" for value in values), "flat", is_flat)


def soak_modes():
    with scratch_jobs() as jobs:
        for mode, differences in differences_by_mode(jobs, MODE_STEPS, "inductor").items():
            figure = ", ".join(differences) or f"no difference in {MODE_STEPS:,} steps"
            report(f"{mode}: losses, graph breaks, recompiles and warnings", figure, "none", not differences)


def main():
    for kind in sys.argv[1:] or ("ddp", "fsdp2", "modes"):
        soak_modes() if kind == "modes" else soak(kind)


if __name__ == "__main__":
    main()
    conclude()
