"""32 real torch ranks on 4 hosts in network namespaces: the verdict through relays, beside the direct one."""

import json
import os
import sys
import time

from benchmarks.timing import conclude, report, scratch_jobs
from tests.cluster import PORT, cluster_of
from tests.harness import DBGEXT, PREAMBLE, wait_for

HOSTS, PER_HOST, CULPRIT = 4, 8, 21
JOB = f"""
import queue
dist.init_process_group("gloo")
rank = dist.get_rank()
tp, _ = dist.new_subgroups({PER_HOST})
dp, _ = dist.new_subgroups_by_enumeration([list(range(n, {HOSTS * PER_HOST}, {PER_HOST})) for n in range({PER_HOST})])
for step in range(10):
    if step == 5 and rank == {CULPRIT}:
        print("READY", flush=True)
        queue.Queue().get()
    dist.all_reduce(torch.ones(8), group=tp)
    dist.all_reduce(torch.ones(8), group=dp)
"""


def main():
    with scratch_jobs() as jobs, cluster_of(jobs, HOSTS) as cluster:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes", HOSTS, "--nproc-per-node", PER_HOST]
        torchrun += ["--master-addr", "node1", "--master-port", PORT]
        script = jobs.write(PREAMBLE + JOB)
        nodes = [
            jobs.spawn(
                cluster.on(1 + n, [*DBGEXT, "run", "--name", "J", "--", *torchrun, "--node-rank", n, script]),
                env={"GLOO_SOCKET_IFNAME": "eth0"},
            )
            for n in range(HOSTS)
        ]
        wait_for(lambda: "READY" in nodes[CULPRIT // PER_HOST].log, lambda: nodes[0].log, timeout=400)
        wait_for(lambda: cluster.json("diagnose")["state"] == "hung", "the hang")
        verdicts = {}
        for way, most_direct, options in (
            ("direct", 256, []),
            ("relays", 0, []),
            ("one port", 0, ["--via", "node2:9740"]),
        ):
            os.environ["DBGEXT_DIRECT_RANKS"], began = str(most_direct), time.perf_counter()
            verdict = cluster.json("diagnose", *options)
            print(f"{way}: {time.perf_counter() - began:.1f} s, {verdict['summary']}")
            verdicts[way] = {key: verdict[key] for key in ("state", "culprits", "cause", "where", "failures")}
        is_same = len(set(map(json.dumps, verdicts.values()))) == 1 and verdicts["direct"]["culprits"] == [CULPRIT]
        report("32 real ranks through relays", "the same verdict" if is_same else verdicts, "the same", is_same)


if __name__ == "__main__":
    main()
    conclude()
