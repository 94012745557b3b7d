"""Which threads of a sample are the job's. The stacks are cut as py-spy cut them on a real rank."""

import pytest

from dbgext.sidecar.folded_stacks import read_samples

SITE, STDLIB = "/env/lib/python3.11/site-packages", "/usr/lib/python3.11"
MAIN = "thread (7): MainThread;<module> (/job/train.py:9) 50"
AGENT = f"_run ({SITE}/dbgext/agent/threads.py:37)"


def threads_of(*lines):
    return {stack["thread"] for stack in read_samples("\n".join([MAIN, *lines]), 7)["stacks"]}


@pytest.mark.parametrize(
    "lines",
    [
        [f"thread (8);{AGENT} 50", "thread (8) 2", "thread (8);__spec__ (__loader__:-2061393424) 1"],
        [f"thread (8): Dummy-1;{AGENT};log (/job/train.py:3) 1"],
        [f"thread (8);undisturbed ({SITE}/dbgext/agent/atomic.py:23) 1"],
        [f"thread (8);_get_instructions_bytes ({STDLIB}/dis.py:492);<lambda> (<string>:1) 1"],
        ["thread (8) 1"],
    ],
    ids=["whole and cut", "named by logging", "cut in the agent", "cut in the standard library", "no frames"],
)
def test_the_agents_threads_are_left_out_however_they_were_caught(lines):
    assert threads_of(*lines) == {"MainThread"}


@pytest.mark.parametrize(
    ("line", "name"),
    [
        (f"thread (8);unpack_hook ({SITE}/torch/utils/checkpoint.py:1150) 1", "native-8"),
        ("thread (8);hook (/job/train.py:4) 1", "native-8"),
        (f"thread (8): logger;wait ({STDLIB}/threading.py:327) 1", "logger"),
        (f"thread (8): loader;start_thread ({SITE}/dbgext/agent/threads.py:14) 1", "loader"),
    ],
)
def test_the_jobs_threads_stay(line, name):
    assert threads_of(line) == {"MainThread", name}
