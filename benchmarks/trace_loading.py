"""Loading and breaking down a large trace, beside HolisticTraceAnalysis.

That goes into a scratch environment, unless HTA_PYTHON names a Python that has it.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import conclude, report

MEGABYTES = 100
RUNS = 3
# Imports are not timed. Memory is the peak of the whole process, or of its largest child.
MEASURE = """
import json, resource, sys, time
{imports}
began = time.perf_counter()
{work}
took = time.perf_counter() - began
own = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
peak = max(own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
print(json.dumps({{"seconds": took, "mb": peak / 1024, "figures": [float(each) for each in figures]}}))
"""
OURS = MEASURE.format(
    imports="import dbgext, dbgext.job",
    work="figures = dbgext.connect(sys.argv[1]).profile().breakdown.loc[0, ['idle_pct', 'compute_pct', 'overlap_pct']]",
)
PEER = MEASURE.format(
    imports="from hta.trace_analysis import TraceAnalysis",
    work="""
analysis = TraceAnalysis(trace_dir=sys.argv[1])
shares = analysis.get_temporal_breakdown(visualize=False).loc[0, ["idle_time_pctg", "compute_time_pctg"]]
figures = [*shares, analysis.get_comm_comp_overlap(visualize=False).loc[0, "comp_comm_overlap_pctg"]]
""",
)


def step_events(step, chance):
    """A made-up step in Kineto's format: operators, their launches, kernels on two streams, and the flows between."""
    start = 1_700_000_000_000_000 + step * 100_000

    def event(cat, name, pid, tid, ts, dur, **args):
        return {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args}

    yield event("user_annotation", f"ProfilerStep#{step}", 100, 100, start, 99_990)
    for index in range(990):
        number, at, is_collective = step * 1000 + index + 1, start + 5 + index * 100, index % 30 == 0
        ids, stream = {"External id": number, "correlation": number}, 20 if is_collective else 7
        kernel = (
            f"void at::native::vectorized_elementwise_kernel<4, at::native::Functor{index % 150}<float>>(int, float*)"
        )
        name, length = (
            ("ncclKernel_AllReduce_RING_LL_Sum_float", 900) if is_collective else (kernel, chance.randint(5, 95))
        )
        shapes = {"External id": number, "Input Dims": [[64, 1024], [1024, 1024]], "Input type": ["float", "float"]}
        yield event("cpu_op", f"aten::outer{index % 40}", 100, 100, at, 60, **shapes)
        yield event("cpu_op", f"aten::inner{index % 60}", 100, 100, at + 5, 40, **shapes)
        yield event("cuda_runtime", "cudaLaunchKernel", 100, 100, at + 10, 10, cbid=211, **ids)
        launch = {"device": 0, "stream": stream, "grid": [64, 1, 1], "block": [128, 1, 1], "registers per thread": 32}
        yield event("kernel", name, 0, stream, at + 30, length, **ids, **launch)
        yield {"ph": "s", "id": number, "pid": 100, "tid": 100, "ts": at + 10, "cat": "ac2g", "name": "ac2g"}
        yield {
            "ph": "f",
            "id": number,
            "pid": 0,
            "tid": stream,
            "ts": at + 30,
            "cat": "ac2g",
            "name": "ac2g",
            "bp": "e",
        }


def write_trace(path):
    chance, step = random.Random(0), 0
    with path.open("w") as file:
        file.write('{\n"schemaVersion": 1,\n"distributedInfo": {"rank": 0},\n"traceEvents": [\n')
        while file.tell() < MEGABYTES * 1e6:
            file.write(",\n" * bool(step) + ",\n".join(map(json.dumps, step_events(step, chance))))
            step += 1
        file.write("]}")


def peer_python(folder):
    if given := os.environ.get("HTA_PYTHON"):
        return given
    subprocess.check_call([sys.executable, "-m", "venv", folder])
    subprocess.check_call([folder / "bin/pip", "install", "--quiet", "HolisticTraceAnalysis==0.5.0"])
    return folder / "bin/python"


def main():
    with tempfile.TemporaryDirectory() as scratch:
        (traces := Path(scratch, "traces")).mkdir()
        write_trace(traces / "rank0.json")
        programs = [(sys.executable, OURS), (peer_python(Path(scratch, "peer")), PEER)]
        runs = [
            [
                json.loads(subprocess.check_output([python, "-c", code, traces]).splitlines()[-1])
                for python, code in programs
            ]
            for _ in range(RUNS)
        ]
    (our_s, peer_s), (our_mb, peer_mb) = (
        [statistics.median(run[side][key] for run in runs) for side in (0, 1)] for key in ("seconds", "mb")
    )
    figure = f"{our_s:.2f} s against {peer_s:.1f} s, {peer_s / our_s:.1f}× as fast"
    report(f"load and break down {MEGABYTES} MB", figure, "2× as fast", peer_s >= 2 * our_s)
    report(
        "peak memory", f"{our_mb:.0f} MB against {peer_mb:.0f} MB, {our_mb / peer_mb:.2f}×", "less", our_mb < peer_mb
    )
    apart = max(abs(a - b) for a, b in zip(*(side["figures"] for side in runs[0]), strict=True))
    report("idle, compute and overlap", f"at most {apart:.2f} points apart", "0.5", apart <= 0.5)


if __name__ == "__main__":
    main()
    conclude()
