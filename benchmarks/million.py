"""The merge and the analysis on digests alone, without sockets: what the notebook's machine pays for a large job.

Relays' answers are made beforehand, as they would be on the job's hosts.
"""

import json
import os
import resource
import subprocess
import sys
import time
from types import SimpleNamespace

from dbgext.analysis.verdict import judge
from dbgext.gathering import diagnosis
from dbgext.gathering.asking import Asker
from dbgext.protocol import relaying
from dbgext.protocol.collector import without_collector
from dbgext.protocol.messages.peers import RelayReply
from dbgext.protocol.replies import Answer, Replies
from dbgext.results.stacks import Stacks
from dbgext.sources import survey
from dbgext.sources.checking import checked
from tests import large_jobs

SIZES = os.environ.get("SIZES", "100000 1000000").split()


def relay_answers(job, of):
    for first in range(0, job.size, relaying.MOST_BEHIND_A_RELAY):
        merged = Replies()
        for rank in range(first, min(first + relaying.MOST_BEHIND_A_RELAY, job.size)):
            merged.add_digest(Answer(rank, "", None, {"facts": job.facts(rank, of)}))
        yield json.dumps(relaying.pack(merged))


@without_collector
def surveyed(job, of, texts):
    def ask(query, ranks):
        replies = Replies(world_size=job.size)
        for text in texts if query.name == "digest" else []:
            relaying.take(replies, Answer(0, "", None, checked(json.loads(text), RelayReply)), query.reply, checked)
        for rank in ranks or []:
            replies.answers.append(Answer(rank, "", None, large_jobs.answer(job, rank, query.name, query.params)))
        return replies

    replies = survey.stacks(ask, {}) if of == "stacks" else survey.look(ask, {"last": 256})
    replies.likeness |= {"hosts": [f"node{rank // 8}" for rank in range(job.size)], "pids": [None] * job.size}
    return replies


def measure(size):
    job = large_jobs.HungJob(size, size // 3)
    for of in ("stacks", "look"):
        texts = list(relay_answers(job, of))
        began = time.perf_counter()
        replies = surveyed(job, of, texts)
        merged = time.perf_counter()
        if of == "stacks":
            assert str(Stacks(replies, False, False)).startswith(f"Rank {job.culprit} is at data.py")
        else:
            source = SimpleNamespace(is_live=True, ask=lambda *_, replies=replies: replies)
            verdict = judge(diagnosis.gather(Asker(source, 10), None)[0])
            assert (verdict.state, verdict.culprits) == ("hung", [job.culprit])
        print(
            f"{'stacks' if of == 'stacks' else 'diagnose'}, {size:,} ranks: {sum(map(len, texts)) / 1e6:.1f} MB from "
            f"{len(texts):,} relays, merge {merged - began:.1f} s, analysis {time.perf_counter() - merged:.1f} s, "
            f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB",
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(int(sys.argv[1]))
    else:
        for size in SIZES:
            subprocess.run([sys.executable, "-m", "benchmarks.million", size], check=True)
