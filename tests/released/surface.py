"""The public surface of whichever dbgext is importable, as data. It uses nothing but that surface.

To pin a release: check it out, and run `python -m tests.released.surface > tests/released/COMMIT/surface.json`.
"""

import argparse
import contextlib
import importlib
import inspect
import io
import json
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import pandas as pd
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import dbgext
import dbgext.cli
from tests.harness import TESTS, jobs_in

SNAPSHOT = TESTS / "snapshots/version-1.zip"
FUNCTIONS = ["dbgext.cli:main", "dbgext.cli:build_parser", "dbgext.panel:register", "dbgext.companion:main"]
ROUTES_WITH_PLAIN_REPLIES = ["status", "stacks", "collectives", "look", "env", "network", "store", "meet"]
JOB = """
import dbgext

count = script = arguments = probe = port = rank = 0  # The variables that a pin expects of `stacks --locals`.

@dbgext.handler
def size():
    return {"ranks": dist.get_world_size()}

dist.init_process_group("gloo")
print("READY", flush=True)
while True:
    time.sleep(0.02)
    (dist.recv if dist.get_rank() else dist.send)(torch.ones(1), 1 - dist.get_rank())
    dist.broadcast(torch.ones(1), 0)
"""


def parameters(function):
    """In order, as `name`, `name=default`, `/name` if only positional, and `*name` if only a keyword."""
    marks = {"POSITIONAL_ONLY": "/", "KEYWORD_ONLY": "*", "VAR_POSITIONAL": "...", "VAR_KEYWORD": "**"}
    return [
        marks.get(each.kind.name, "") + each.name + ("" if each.default is each.empty else f"={each.default!r}")
        for each in inspect.signature(function).parameters.values()
    ]


def members(value):
    """Each public attribute, with its parameters if it is a method."""
    names = [name for name in dir(value) if not name.startswith("_")]
    found = {name: inspect.getattr_static(value, name) for name in names}
    return {
        name: {"parameters": parameters(getattr(value, name))} if inspect.isroutine(member) and callable(member) else {}
        for name, member in found.items()
    }


def keys(value):
    """The keys of some JSON, at every depth. Keys that are data, such as ranks and upper-case names, are left out."""
    if isinstance(value, dict):
        return {key: keys(item) for key, item in value.items() if key.isidentifier() and key.islower()}
    merged = {}
    for item in value if isinstance(value, list) else ():
        merged = _joined(merged, keys(item))
    return merged


def _joined(one, other):
    return {key: _joined(one.get(key, {}), other.get(key, {})) for key in one | other}


def result(value):
    frames = {name: getattr(value, name) for name in ("df", "connections", "breakdown") if hasattr(value, name)}
    columns = {name: list(frame.columns) for name, frame in frames.items() if isinstance(frame, pd.DataFrame)}
    return {"members": members(value), "columns": columns, "json": keys(json.loads(value.to_json()))}


def flags(parser):
    described = {}
    for action in parser._actions:
        if not isinstance(action, argparse._SubParsersAction):
            default = None if action.default in (argparse.SUPPRESS, inspect.Parameter.empty) else action.default
            details = {"takes": str(action.nargs), "default": repr(default), "choices": list(action.choices or [])}
            described |= dict.fromkeys(action.option_strings or [action.dest], details)
    return described


def magics():
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    dbgext.load_ipython_extension(shell)
    found = {name: magic for name, magic in shell.magics_manager.magics["line"].items() if name.startswith("dist_")}
    words = {
        name: magic.__doc__.partition("\n\n")[0].replace("[", " ").replace("]", " ") for name, magic in found.items()
    }
    return {name: [word for word in usage.split() if word.startswith("-")] for name, usage in words.items()}


def without_a_job():
    parser = dbgext.cli.build_parser()
    verbs = next(action for action in parser._actions if isinstance(action, argparse._SubParsersAction)).choices
    job = dbgext.connect(SNAPSHOT)
    results = {
        verb: getattr(job, verb)()
        for verb in ("ranks", "stacks", "collectives", "heatmap", "diagnose", "env", "store", "counters", "net")
    }
    results |= {"collectives --raw": job.collectives(raw=True), "heatmap --by lag": job.heatmap(by="lag")}
    results["jobs"] = dbgext.jobs()
    exported = {name: getattr(dbgext, name) for name in [*dbgext.__all__, "load_ipython_extension"]}
    for name in FUNCTIONS:
        module, _, function = name.partition(":")
        exported[name] = getattr(importlib.import_module(module), function)
    return {
        "exported": {
            name: {"parameters": parameters(f)} if inspect.isfunction(f) else {} for name, f in exported.items()
        },
        "scripts": [f"{point.name} = {point.value}" for point in metadata.distribution("dbgext").entry_points],
        "class": f"{type(job).__module__}.{type(job).__name__}",
        "job": members(job),
        "flags": {"": flags(parser)} | {verb: flags(each) for verb, each in verbs.items()},
        "magics": magics(),
        "results": {verb: result(value) for verb, value in results.items()},
    }


def with_a_job(jobs):
    running = jobs.start(JOB).wait_for_log("READY", 2)
    job = running.connect()
    running.verdict_when(lambda _: job.ranks().df["progress"].min() > 10)
    profile, samples = job.profile(duration=0.3), job.sample(duration=0.3)
    results = {
        "eval": job.eval("1"),
        "call": job.call("size"),
        "stacks --locals": job.stacks(locals=True),
        "profile": profile,
        "profile.compare": profile.compare(0),
        "sample": samples,
        "sample.flamegraph": samples.flamegraph,
        "pdb --command": job.pdb(0, command="p 1"),
        "save": job.save(jobs.folder / "saved.zip"),
    }
    with job.console(0) as console:
        console_members = members(console)
    described = {
        "console": console_members,
        "routes": job.call("", ranks=0).df["value"][0],
        "replies": {name: keys(job.call(name, ranks=0).df["value"][0]) for name in ROUTES_WITH_PLAIN_REPLIES},
    }
    jobs.kill()
    jobs.wait_until_gone()
    with contextlib.redirect_stdout(io.StringIO()):
        results["watch"] = job.watch(output=jobs.folder)
    return described | {"results": {verb: result(value) for verb, value in results.items()}}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, jobs_in(Path(folder)) as started:
        json.dump({"without a job": without_a_job(), "with a job": with_a_job(started)}, sys.stdout, indent=1)
