"""`eval --fetch` on real jobs, and what the client makes of a rank's nodes."""

import json

import numpy as np
import pytest

from dbgext import DbgextError
from dbgext.protocol.registry import Registry
from dbgext.tables.fetched import unpack
from tests.harness import cli, wait_for
from tests.test_emulated_gpus import ON_A_GPU, SLEEPING

VALUES = """
import collections, dataclasses, http, numpy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

dist.init_process_group("gloo")
rank = dist.get_rank()
grid = torch.arange(24.0).reshape(4, 6) + rank
large = torch.arange(10_000_000, dtype=torch.float32).reshape(1000, -1)
sharded = distribute_tensor(torch.arange(24.0).reshape(4, 6), init_device_mesh("cpu", (2,)), [Shard(0)])
freed = torch.ones(8)
freed.untyped_storage().resize_(0)

Slotted = dataclasses.make_dataclass("Slotted", ["size"], slots=True)

class Unpicklable:
    def __reduce__(self):
        raise SystemExit
    def __repr__(self):
        return "<mine>"

print("READY", flush=True)
time.sleep(999)
"""
KEPT = "len(sys.modules['dbgext.agent.fetch']._parcels)"


@pytest.mark.torch
def test_values_arrive_as_arrays_and_containers_by_rank(jobs, shell):
    running = jobs.start(VALUES, env={"PRELOAD": "torch.distributed.tensor"}).wait_for_ranks("READY", 2)
    job, grid = running.connect(), np.arange(24, dtype=np.float32).reshape(4, 6)

    fetched = shell.value("%dist_eval --fetch grid")
    assert list(fetched) == [0, 1]
    assert (fetched[1].dtype, fetched[1].tolist()) == (np.float32, (grid + 1).tolist())
    assert fetched.df["value"][1] is fetched[1]
    assert "array(float32, shape=[4, 6], 1 to 24)" in repr(fetched)
    assert json.loads(cli("eval", "--fetch", "--json", "grid[0, :2]").stdout)["rows"][1]["value"] == [1, 2]

    forms = {
        "grid.bfloat16()": grid,
        "grid.half()": grid.astype(np.float16),
        "grid.t()[1:, ::2]": grid.T[1:, ::2],
        "torch.nn.Parameter(grid) * 2": grid * 2,
        "grid > 3": grid > 3,
        "grid[0, 5].long()": np.array(5),
        "grid[:0]": grid[:0],
        "grid[0].expand(2, 6)": grid[[0, 0]],
        "(grid * 1j).conj()": (grid * -1j).astype(np.complex64),
        "grid.numpy().T": grid.T,
        "large[:, 7]": np.arange(7, 10_000_000, 10_000, dtype=np.float32),
        "large.t()": np.arange(10_000_000, dtype=np.float32).reshape(1000, -1).T,
    }
    for array, expected in zip(job.eval(f"[{', '.join(forms)}]", 0, fetch=True)[0], forms.values(), strict=True):
        np.testing.assert_array_equal(array, expected, strict=True)

    nested = "{'a': [1, (2.5, None)], 3: collections.deque(['é', b'x']), (1, 2): {1j}, 'o': Unpicklable(), grid: 2**70}"
    expected = {"a": [1, (2.5, None)], 3: ["é", b"x"], (1, 2): [1j], "o": "<mine>", 4: 2**70}
    assert job.eval(nested, fetch=True)[1] == expected

    odd = "{grid: 1, 0: http.HTTPStatus.OK}, Slotted(numpy.float32(2)), numpy.ma.array([1], mask=[1])"
    keys, slotted, masked = job.eval(odd, fetch=True)[0]
    assert (keys, slotted, masked[:12]) == ({"key 0": 1, 0: 200}, {"size": 2.0}, "masked_array")

    shards = job.eval("sharded", fetch=True)
    assert shards[1].tolist() == grid[2:].tolist()
    assert (shards[1].placements, shards[1].global_shape, shards[1].coordinate) == (("Shard(dim=0)",), (4, 6), (1,))
    assert list(shards.df["placement"]) == ["Shard(dim=0)"] * 2

    door = Registry(jobs.registry).processes(running.name)[0]
    through_one_port = running.connect(via=f"127.0.0.1:{door.port}").eval("large[:200]", fetch=True)
    assert [array[-1, -1] for array in through_one_port.values()] == [1_999_999] * 2

    partly = job.eval("grid if rank else 1 / 0", fetch=True)
    assert (list(partly), partly.failures) == ([1], {0: "ZeroDivisionError: division by zero"})
    for expression, cause in {"freed": "freed", "grid.to_sparse()": "to_dense", "[0] * 10**6": "100,000 items"}.items():
        assert cause in job.eval(expression, 0, fetch=True).failures[0]

    # It has no memory of its own, so a copy before the refusal would not fit the machine.
    with pytest.raises(DbgextError, match=r"is 8 TB on 2 ranks .* limit is 256 MB in all\. .* as with \[:32\]"):
        job.eval("torch.ones(1).expand(10**6, 10**6)", fetch=True)
    assert "limit is 50 MB" in cli("eval", "--fetch", "--limit", 50, "large").stderr
    assert set(job.eval(KEPT).df["value"]) == {0}


@pytest.mark.torch
def test_a_gpu_is_read_unless_it_hangs(jobs):
    source = """
own = (torch.arange(6.0) + rank).reshape(2, 3).bfloat16().cuda()
print("READY", flush=True)
while not os.path.exists("stall"):
    time.sleep(0.01)
torch.cuda._sleep(10**13 * rank)
print("STALLED", flush=True)
time.sleep(999)
"""
    job = jobs.start(ON_A_GPU + source, env=SLEEPING, emulated=True).wait_for_ranks("READY", 2)
    assert job.connect().eval("own.t()[1:]", fetch=True)[1].tolist() == [[2, 5], [3, 6]]
    (jobs.folder / "stall").touch()
    stalled = job.wait_for_log("STALLED", 2).connect().eval("own", timeout=3, fetch=True)
    assert list(stalled) == [0]
    assert "may hang" in stalled.failures[1]
    wait_for(lambda: set(job.connect().ranks().df["state"]) == {"running"}, "the ranks to answer")


@pytest.mark.parametrize(
    "nodes",
    [
        [],
        [{"kind": "array", "dtype": "object", "shape": [1], "offset": 0, "size": 8}],
        [{"kind": "array", "dtype": "f4,O", "shape": [1], "offset": 0, "size": 12}],
        [{"kind": "array", "dtype": "float32", "shape": [10**12], "offset": 0, "size": 4 * 10**12}],
        [{"kind": "list", "count": 10**18}],
        [{"kind": "list", "count": 1}] * 5000,
        [{"kind": "text"}],
    ],
)
def test_malformed_nodes_are_an_error_and_make_no_objects(nodes):
    with pytest.raises(ValueError, match=r"malformed|numbers|reshape|deep"):
        unpack(nodes, np.zeros(16, np.uint8))
