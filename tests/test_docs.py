"""The docs cannot drift: their reference is the help itself, their links lead somewhere, and their commands run."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap

import pytest

from dbgext import cli
from dbgext.protocol.registry import Registry
from tests.harness import PREAMBLE, ROOT, TESTS
from tests.recordings import replayed
from tests.simulation import Call, Run, write

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]

# It has the names that the docs' examples use, and moves, so that it can be profiled.
TRAIN = """
def train_step(batch):
    loss = model(batch).sum()
    time.sleep(0.05)
    dist.all_reduce(loss.detach())

dist.init_process_group("gloo")
model = torch.nn.Linear(2, 1)
optimizer = type("Optimizer", (), {"param_groups": [{"lr": 0.1}]})
print("READY", flush=True)
while True:
    train_step(torch.ones(2))
"""


def reference():
    """From what `--help` is made of, since its layout differs between Pythons."""
    sections = []
    for name, parser in cli.build_parser()._subparsers._group_actions[0].choices.items():
        rows = []
        for action in parser._actions[1:]:
            value = "" if action.nargs == 0 else action.metavar or "\\|".join(action.choices or [action.dest.upper()])
            rows.append(f"| `{' '.join(filter(None, [', '.join(action.option_strings), value]))}` | {action.help} |\n")
        own = [row for row in rows if not row.startswith(("| `--job ", "| `--via ", "| `--json`"))]
        table = f"\n| Option | Meaning |\n|---|---|\n{''.join(own)}" if own else ""
        sections.append(f"### {name}\n\n{parser.description}\n{table}")
    return "## Reference\n\nThe verbs that ask a job also take `--job`, `--via` and `--json`.\n\n" + "\n".join(sections)


def assert_is_current(page, expected):
    if os.environ.get("UPDATE_DOCS"):
        page.write_text(expected)
    assert page.read_text() == expected, "renew it with UPDATE_DOCS=1"


def test_the_reference_is_the_help():
    page = ROOT / "docs/verbs.md"
    assert_is_current(page, page.read_text().partition("## Reference")[0] + reference())


def output_of(name, verb):
    result = getattr(replayed(name, at=3), verb)()
    if verb == "diagnose":
        result.for_the_terminal("")
    folded = (
        textwrap.fill(line, 112, subsequent_indent="    " * line.startswith(" ")) for line in str(result).split("\n")
    )
    return "\n".join(folded)


def test_the_answers_to_questions_are_true_output():
    page = ROOT / "docs/questions.md"
    example = re.compile(r"(\]\(\.\./tests/([\w/]+)\.py\).*?```console\n\$ dbgext (\w+)\n).*?```", re.DOTALL)
    expected, count = example.subn(lambda each: f"{each[1]}{output_of(each[2], each[3])}\n```", page.read_text())
    assert count == expected.count("$ dbgext") > 0
    assert_is_current(page, expected)


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w-]", "", each.lower().replace(" ", "-")) for each in headings]


def test_a_benchmark_that_misses_a_target_fails():
    paths = list(ROOT.glob("benchmarks/*.py"))
    for path in paths:
        assert path.read_text().endswith("    conclude()\n") or "    report(" not in path.read_text(), path.name
    program = [f"import benchmarks.{path.stem}" for path in paths] + [
        "from benchmarks.timing import conclude, report",
        "report('first', 1, 2, True); conclude(); report('second', 3, 2, False); report('third', 1, 2, True)",
        "conclude()",
    ]
    done = subprocess.run([sys.executable, "-c", "\n".join(program)], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr, done.stdout.count("target")) == (1, "Missed: second\n", 3)


@pytest.mark.torch
def test_commands_run(jobs, shell, monkeypatch):
    blocks = [block for page in sorted(PAGES) for block in re.findall(r"```\w*\n(.*?)```", page.read_text(), re.DOTALL)]
    lines = dict.fromkeys(line for block in blocks for line in block.splitlines() if re.match("dbgext |%dist_", line))
    commands = [re.sub(r"\s+#.*", "", line) for line in lines if "…" not in line]  # That marks a synopsis.
    monkeypatch.chdir(jobs.folder)
    monkeypatch.setenv("HOME", str(jobs.folder))
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    for folder in (".cache/torch", "logs/node1"):
        write(jobs.folder / folder, Run([[0, 1]], {0: [Call(0, "barrier")], 1: []}).dumps())
    shutil.copy(TESTS / "logs/raises.log", "slurm-123.out")
    shutil.copytree(TESTS / "logs/two_nodes_raises", "runs/2291")
    os.rename(shutil.make_archive("runs", "gztar", "runs"), "from-a-colleague.tar.gz")
    jobs.write(PREAMBLE + TRAIN)
    launch = next(command for command in commands if command.startswith("dbgext run"))
    running = jobs.spawn(shlex.split(launch), env={"PET_MASTER_PORT": str(jobs.port())}).wait_for_log("READY", 4)
    registry = Registry(jobs.registry)
    port = registry.processes(registry.names()[0])[0].port

    for command in commands:
        if re.match(r"dbgext (run|watch|call) ", command):  # test_watch and test_extending run the like of these.
            cli.build_parser().parse_args(shlex.split(command)[1:])
        elif command.startswith("%dist_pdb") and " -c " not in command:
            cli.build_parser().parse_args(["pdb", *shlex.split(command)[1:]])  # test_lab has the widget.
        elif command.startswith("%"):
            assert shell.value(command) is not None, command
        else:
            text = command.replace("localhost:9740", f"127.0.0.1:{port}")
            done = subprocess.run(["sh", "-c", text], input="", capture_output=True, text=True, timeout=90)
            assert (done.returncode, done.stderr) == (0, ""), command
    assert running.process.poll() is None


def test_the_magics_and_the_help_load_no_pandas():
    program = """
import sys, IPython
from dbgext import cli
IPython.InteractiveShell.instance().run_line_magic("load_ext", "dbgext")
assert "diagnose" in cli.build_parser().format_help()
print(sorted({"numpy", "pandas", "rich", "plotly"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
