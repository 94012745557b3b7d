"""A torch that has renamed one of its private names loses one feature, and says so."""

import ast
import sys

import pytest

import dbgext
from dbgext.agent import torch_names
from tests.harness import PREAMBLE, ROOT, jobs_in

FEATURES = [name for name, value in vars(torch_names).items() if isinstance(value, torch_names.Feature)]
# One job of one rank for each feature, forked so that torch is imported once.
JOBS = f"""
import dbgext
from dbgext.agent import torch_names

for feature in {FEATURES}:
    if os.fork() == 0:
        os.dup2(os.open(feature, os.O_WRONLY | os.O_CREAT), 2)
        for name in getattr(torch_names, feature).names[:1]:
            name.paths = tuple(path + "_renamed" for path in name.paths)
        os.environ.update(RANK="0", WORLD_SIZE="1", DBGEXT_NUMERICS="1" if feature == "NUMERICS" else "")
        dbgext.start(feature)
        dist.init_process_group("gloo", init_method=f"file://{{os.getcwd()}}/{{feature}}.store", rank=0, world_size=1)
        print("READY", flush=True)
        while True:
            dist.broadcast(torch.ones(1), 0)
            time.sleep(0.02)
os.wait()
"""


@pytest.fixture(scope="module")
def crippled(tmp_path_factory):
    with jobs_in(tmp_path_factory.mktemp("names")) as jobs:
        jobs.spawn([sys.executable, jobs.write(PREAMBLE + JOBS)]).wait_for_log("READY", len(FEATURES))
        yield jobs


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.torch
def test_a_missing_name_turns_off_one_feature(feature, crippled):
    job = dbgext.connect(feature)
    said = {
        "COLLECTIVES": job.collectives().failures.get(0, ""),
        "TIMEOUTS": attempt(lambda: job.call("hold", holder="test", lease=0)),
        "PROFILE": attempt(lambda: job.profile(duration=0.1)),
        "COUNTERS": attempt(lambda: job.counters(interval=0.05)),
        "READBACK": attempt(lambda: job.eval("dbgext.agent.readback._from_device(torch.ones(1))")),
    }
    said |= {} if feature in said else {feature: (crippled.folder / feature).read_text()}
    assert f"_renamed, which turns off {getattr(torch_names, feature).title}." in said[feature]
    assert [name for name, text in said.items() if "turns off" in text] == [feature]
    assert (crippled.folder / feature).read_text().count("cannot be fully debugged") <= 1
    assert job.stacks().failures == {}
    assert job.diagnose().culprits == []


def attempt(verb):
    try:
        return str(verb().failures)
    except dbgext.DbgextError as error:
        return str(error)


def test_private_names_are_in_one_module():
    """Outside it, the agent reads private attributes only of its own objects and of Python's own."""
    found = [
        f"{path.name}: {ast.unparse(node)}"
        for path in (ROOT / "dbgext/agent").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.startswith("__")
        if ast.unparse(node.value) not in ("self", "super()", "sys", "threading", "_Window", "Console")
    ]
    assert found == []
