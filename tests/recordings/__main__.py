"""Record the zoo's jobs again: `make recordings`, or `python -m tests.recordings WORD…` for those so named."""

import contextlib
import lzma
import os
import socket
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

from dbgext import DbgextError
from dbgext.gathering.diagnosis import ENTRIES
from dbgext.protocol import handlers
from dbgext.protocol.registry import Registry
from dbgext.sources import snapshot_file
from dbgext.sources.discovery import open_target
from dbgext.sources.snapshot import part_name
from tests.answers import ENDED, chosen
from tests.harness import EMULATOR_VENV, TESTS, jobs_in, wait_for
from tests.recordings import EVERY_S, LENGTH_S, path_of, remains

# What explains a fault, and does not change while it lasts.
ONCE = [handlers.STACKS({"children": True}), handlers.PROBES({}), handlers.TIME_SPENT({"duration": 1.2})]
ONCE += [handlers.TRENDS({"most_rows": 256, "readings": "few"}), handlers.READINGS({"most_rows": 2, "readings": "all"})]


def record(job, jobs):
    if job.name in ENDED:
        return remains.as_text(jobs.registry, job.run_to_its_end(jobs).name)
    running = job.start(jobs)
    wait_for(lambda: Registry(jobs.registry).processes(running.name), "the job to register")
    source, began, lines = open_target(running.name, 10), time.monotonic(), []

    def keep(query):
        asked = time.monotonic() - began
        replies = source.ask(query, None, 10)
        for answer in replies.answers:
            if view := answer.body.get("network"):
                view["interfaces"] = [each for each in view["interfaces"] if each[0] == "lo"]
                view["own_name_addresses"] = []
        lines.append(f"{asked:.3f} {part_name(query)} {snapshot_file.encode(replies).decode()}")

    while time.monotonic() - began < LENGTH_S:
        keep(handlers.LOOK({"last": ENTRIES}))
        time.sleep(-(time.monotonic() - began) % EVERY_S)
    for query in ONCE:
        with contextlib.suppress(DbgextError):
            keep(query)
    return "\n".join(lines)


def without_this_machine(text, folder):
    replacements = {
        str(EMULATOR_VENV): "/venv",
        sysconfig.get_path("purelib"): "/venv/lib/python3.11/site-packages",
        os.path.dirname(os.__file__): "/usr/lib/python3.11",
        str(TESTS): "/app",
        str(TESTS.parent): "/venv/lib/python3.11/site-packages",
        str(folder): "/run",
        f'"{socket.gethostname()}"': '"node"',
    }
    for ours, neutral in replacements.items():
        text = text.replace(ours, neutral)
    return text


if __name__ == "__main__":
    for each in chosen(sys.argv[1:]):
        with tempfile.TemporaryDirectory() as folder, jobs_in(Path(folder)) as started:
            content = lzma.compress(without_this_machine(record(each, started), folder).encode())
        path_of(each.name).parent.mkdir(exist_ok=True)
        path_of(each.name).write_bytes(content)
        print(f"{each.name}: {len(content) / 1000:.0f} kB", flush=True)
