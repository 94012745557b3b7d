"""What `history` and `--numerics` cost a step, and what `compare` costs on a model of 1 GB."""

import json
import threading
import time

import psutil

from benchmarks.timing import conclude, report, scratch_jobs, seconds
from tests.harness import EMULATOR_VENV, TESTS

SCRIPT = TESTS / "slow/step_costs.py"
LARGE_MODEL = """
import hashlib
dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(16)))
model[9].weight.data[77, 5] += dist.get_rank()
optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1)
for step in range(10**6):
    time.sleep(0.1)
    dist.barrier()
    optimizer.step()
    if step == 10:
        print("READY", flush=True)
"""
BY_HAND = "[hashlib.sha256(weight.detach().numpy()).hexdigest() for weight in model.parameters()]"


def figures(jobs, *arguments, **options):
    job = jobs.start(SCRIPT, 1, arguments=arguments, **options)
    assert job.process.wait(600) == 0, job.log
    return json.loads(job.log.partition("FIGURES")[2].splitlines()[0])


def time_hooks(jobs):
    for where in ["a CPU", *["an emulated GPU"] * (EMULATOR_VENV / "installed").exists()]:
        found = figures(jobs, "hooks", emulated=where != "a CPU")
        share = found["hooks"] / found["bare"]
        figure = f"{found['hooks'] * 1e6:.0f} µs a step, {share:.2f}× an optimizer's step with nothing to do"
        report(f"history's hooks on {where}", figure, "50 µs", found["hooks"] < 50e-6)
    print(f"  Reading the allocator, at most once a second: {found['allocator'] * 1e6:.0f} µs")


def time_numerics(jobs):
    for model, passes in (("wide", 1), ("deep", 1), ("deep", 4)):
        found = figures(jobs, model, passes, options=["--numerics"])
        size = f"{found['tensors']} tensors, {found['elements'] / 1e6:.1f} M weights, {passes} backward"
        figure = f"{found['ratio']:.3f} ± {found['spread']:.3f} of a step of {found['step'] * 1000:.0f} ms"
        report(f"--numerics on the {model} model ({size})", figure, "1.03", found["ratio"] < 1.03)


def time_compare(jobs):
    job = jobs.start(LARGE_MODEL).wait_for_log("READY", 2).connect(timeout=60)
    ranks = [psutil.Process(pid) for pid in job.ranks().df["pid"]]
    before, peaks, is_done = [rank.memory_info().rss for rank in ranks], [0.0], threading.Event()

    def follow_memory():
        while not is_done.wait(0.005):
            peaks.extend(rank.memory_info().rss - then for rank, then in zip(ranks, before, strict=True))

    (follower := threading.Thread(target=follow_memory)).start()
    began = time.perf_counter()
    result = job.compare("model")
    took = time.perf_counter() - began
    is_done.set()
    follower.join()
    assert set(result.df[~result.df["agrees"]]["name"]) == {"9.weight"}, str(result)
    by_hand = seconds(lambda: job.eval(BY_HAND))
    pause = str(result).partition("which ")[2].partition(".\n")[0]
    report("compare on 1 GB", f"{took:.1f} s, {took / by_hand:.1f}× SHA-256 in `eval`; it {pause}", "5 s", took < 5)
    report("compare on 1 GB, memory in a rank", f"{max(peaks) / 1e6:.0f} MB more", "100 MB", max(peaks) < 100e6)


def main():
    for measure in (time_hooks, time_numerics, time_compare):
        with scratch_jobs() as jobs:
            measure(jobs)


if __name__ == "__main__":
    main()
    conclude()
