"""Changed input is read or refused, and input past a limit is refused quickly and in little memory."""

import copy
import gzip
import json
import pickle
import random
import subprocess

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import dbgext
from dbgext.protocol.addresses import expand_hosts
from dbgext.sources import stack_text
from tests import parsers
from tests.draws import draws
from tests.harness import DBGEXT
from tests.simulation import write
from tests.test_traces import trace

ODD_VALUES = [
    None,
    True,
    -1,
    0,
    2**31,
    2**70,
    1.5,
    1e308,
    "",
    "x",
    "7",
    "[5]",
    "\ud800",
    [],
    {},
    [[]],
    [[-1]],
    ["a"],
    {"a": 1},
]
THOROUGH = settings(max_examples=draws(25), suppress_health_check=list(HealthCheck))


@pytest.mark.parametrize("parser", parsers.SAMPLES, ids=lambda parser: parser.__name__)
@THOROUGH
@given(
    st.lists(
        st.tuples(
            st.floats(0, 1),
            st.integers(0, 4),
            st.binary(max_size=4) | st.text("0123456789,-[]:", max_size=4).map(str.encode),
        ),
        max_size=3,
    )
)
def test_changed_bytes(parser, changes):
    data = parsers.SAMPLES[parser]
    for where, removed, added in changes:
        at = int(where * len(data))
        data = data[:at] + added + data[at + removed :]
    parser(data)


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(value[key])


@pytest.mark.parametrize(
    "parser", [parsers.dumps, parsers.traces, parsers.black_boxes, parsers.kinds], ids=lambda parser: parser.__name__
)
@THOROUGH
@given(st.integers(0, 10**9))
def test_changed_values(parser, seed):
    rng = random.Random(seed)
    document = json.loads(parsers.SAMPLES[parser])
    for owner, key in rng.sample(list(places_in(document)), rng.randint(1, 2)):
        owner[key] = copy.deepcopy(rng.choice(ODD_VALUES))
    parser(json.dumps(document).encode())


def pickle_that_expands():
    nest = [1, 1]
    for _ in range(60):
        nest = [nest, nest]
    dump = copy.deepcopy(parsers.DUMPS[0])
    dump["entries"][-1]["input_sizes"] = nest
    return pickle.dumps(dump)


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (pickle_that_expands, "far more memory or time"),
        (lambda: b"\x80\x02Nr\xff\xff\xff\x7f.", "far more memory or time"),  # It asks for a memo of 32 GB.
        (
            lambda: b"\x80\x02})" + b"\x85" * 2_000_000 + b"Ns.",
            "far more memory or time",
        ),  # Hashing it overflows the stack.
        (lambda: gzip.compress(b"{" + b" " * (16 << 20), 1) * 64, "over the limit of 256 MB"),
        (lambda: b'{"a":' * 100_000, "damaged"),
        (
            lambda: json.dumps(parsers.DUMPS[0] | {"pg_config": {"0": {"ranks": "[0, 9999999]"}}}).encode(),
            "over the limit",
        ),
    ],
    ids=["shared lists", "huge memo", "deep tuple", "gzip bomb", "deep JSON", "huge job"],
)
def test_a_dump_past_a_limit_is_a_failure_row(make, says, tmp_path):
    folder = write(tmp_path, parsers.DUMPS)
    (folder / "nccl_trace_rank_0").write_bytes(make())
    assert says in dbgext.connect(folder).diagnose().failures[0]


def test_a_trace_that_unpacks_without_end_is_refused_in_little_memory(tmp_path):
    (tmp_path / "bomb.json.gz").write_bytes(gzip.compress(trace(0)[:-1]) + gzip.compress(b" " * (16 << 20)) * 500)
    (tmp_path / "deep.json").write_bytes(trace(1)[:-1] + b', "a":' + b"[" * 1_000_000 + b"}")
    (tmp_path / "good.json").write_bytes(trace(2))
    capped = ["sh", "-c", 'ulimit -d 800000 && OPENBLAS_NUM_THREADS=1 exec "$@"', "sh", *DBGEXT]
    done = subprocess.run([*capped, "profile", "--job", tmp_path, "--json"], capture_output=True, check=True)
    failures = json.loads(done.stdout)["failures"]
    assert "times its packed size" in failures["0"]
    assert "damaged" in failures["1"]


def test_text_past_a_limit():
    for text in ("a" + "[1-99999]" * 5000, "x[" + "1," * 300_000 + "1]"):
        with pytest.raises(dbgext.DbgextError, match="host"):
            expand_hosts(text)
    assert expand_hosts(":" * 1_000_000 + "!") == []
    assert expand_hosts("1," * 150_000 + "1") == ["1"]
    (thread,) = stack_text.from_faulthandler("Thread 0x1\n" + '  File "a", line 1 in b\n' * 200_000)
    assert len(thread["frames"]) == stack_text.MAX_FRAMES
    assert len(stack_text.from_py_spy('Thread 1: "a"\n    f (a.py:1)\n' * 100_000)) == stack_text.MAX_THREADS
