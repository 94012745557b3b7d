"""Reading the frames and tensors of a thread that runs on."""

import subprocess
import sys

import pytest

from tests.draws import some_of
from tests.harness import ROOT
from tests.test_run import other_pythons

# Freeing a tensor lets go of the GIL. Here every collection does, and every value that a reader frees.
RACING = """
import gc, sys, threading, time
from dbgext.agent import frames, variables

def yield_the_gil(*_):
    if threading.current_thread() is not threading.main_thread():
        time.sleep(0.0002)

class Tensor:
    __del__ = yield_the_gil

def narrow(depth):
    note = None
    return narrow(depth - 1) if depth else time.sleep(0)

def wide(depth, a=1.5, b=(), c="c", d=7):
    note = Tensor()
    for count in range(2):
        note, before = Tensor(), count
        wide(depth - 1) if depth and count else time.sleep(0)
        assert before == count, "an old value was written back"

def read():
    for turn in range(25):
        for frame, _ in frames.thread_stack(frames.main_thread_id())[-3:]:
            if "note" in variables.read_locals(frame):
                variables.write_locals(frame, {"note": Tensor()})

gc.callbacks.append(yield_the_gil)
gc.set_threshold(3)
sys.setswitchinterval(0.0002)
threading.excepthook = lambda failure: print(repr(failure.exc_value))
readers = [threading.Thread(target=read) for _ in range(2)]
for reader in readers:
    reader.start()
while any(reader.is_alive() for reader in readers):
    narrow(30), wide(6)
assert gc.isenabled()
gc.disable()
frames.thread_stack(frames.main_thread_id())
assert not gc.isenabled()
"""
# The frame returns, and another takes its memory, just when the reader frees what the job's `locals()` left.
OLD_SNAPSHOT = """
import threading
from dbgext.agent import frames, variables

waiting, freed, returned, seen = threading.Event(), threading.Event(), threading.Event(), {}

class Tensor:
    def __del__(self):
        if threading.current_thread() is reader:
            freed.set()
            returned.wait()

def step():
    first = Tensor()
    locals()
    first, second = None, "of step"
    waiting.set()
    freed.wait()

def next_step():
    first, second = None, "of another frame"
    returned.set()
    reader.join()

def read():
    waiting.wait()
    stack = frames.thread_stack(frames.main_thread_id())
    seen.update(variables.read_locals(next(frame for frame, _ in stack if frame.f_code is step.__code__)))
    freed.set()

(reader := threading.Thread(target=read)).start()
step()
next_step()
assert seen == {"first": None, "second": "of step"}, seen
"""
# Many jobs turn the collector off, and a pinned frame holds its activations.
NOT_PINNED = """
import gc, threading, weakref
from dbgext.agent import handlers
from dbgext.agent.threads import start_thread

class Tensor:
    pass

def step(handler):
    activation = Tensor()
    params = {"locals": True, "expression": "[activation]", "user": "test", "rank": 0, "duration": 0.02}
    done = threading.Event()
    start_thread(lambda: (handlers.find(handler)(params), done.set()))
    assert done.wait(30)
    return weakref.ref(activation)

handlers.evaluate.notice = lambda text: None
gc.disable()
for handler in ("beat", "threads", "eval", "time_spent"):
    assert step(handler)() is None, handler
"""
# Neither the text of an exception nor the value of a path may run the job's code.
NO_CODE_RUNS = """
import pathlib, threading
from dbgext.agent import frames, stacks

class Loud:
    __repr__ = __str__ = __getattr__ = lambda *_: print("it ran")
    computed = property(lambda _: print("it ran"))

class Failure(Exception):
    __str__ = Loud.__str__
    args = Loud.computed

def read():
    raising = stacks.describe_threads({})["threads"][0]["raising"]
    assert (raising["text"], raising["frames"][-1]["function"]) == ("Failure: <Loud>, 7", "fail"), raising
    assert raising["origin"]["text"] == "FileNotFoundError: No such file or directory: 'absent'", raising
    names = ["loud", "loud.computed", "loud.absent", "loud.marker"]
    assert stacks.peek({"thread": frames.main_thread_id(), "variables": names})["values"] == {"loud.marker": "a/b"}

def fail():
    try:
        open("absent")
    finally:
        raise Failure(Loud(), 7)

def clean_up(loud):
    loud.marker = pathlib.Path("a/b")
    (reader := threading.Thread(target=read)).start()
    reader.join()

try:
    fail()
except Failure:
    clean_up(Loud())
"""
PROGRAMS = {"racing": RACING, "old snapshot": OLD_SNAPSHOT, "not pinned": NOT_PINNED, "no code runs": NO_CODE_RUNS}


@pytest.mark.parametrize("python", some_of(list(other_pythons())))
@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_reading_frames_does_no_harm(program, python):
    done = subprocess.run([python, "-c", program], cwd=ROOT, capture_output=True, text=True, timeout=90)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.torch
def test_a_tensor_whose_storage_is_freed_while_it_is_read():
    """As FSDP frees its parameters. A large block is unmapped at once, so that a late read would crash."""
    program = """
import sys, threading, time, torch
from dbgext.agent import values

weight, found = torch.ones(10_000_000), set()
storage = weight.untyped_storage()

def read():
    for _ in range(60):
        found.add("min" in values.summarise_tensor(weight))
        time.sleep(0.003)

(reader := threading.Thread(target=read)).start()
while reader.is_alive():
    storage.resize_(0), time.sleep(0.001), storage.resize_(40_000_000), time.sleep(0.004)
assert False in found
table = torch.arange(12.0).reshape(3, 4)
for view in (table[1:, 2], table.t()[1], table[2, 3], table[0, :2].expand(2, 2), table[1].bfloat16(), table[0] > 1):
    assert values.summarise_tensor(view)["values"] == view.tolist()
"""
    done = subprocess.run([sys.executable, "-W", "ignore", "-c", program], capture_output=True, text=True, timeout=90)
    assert (done.returncode, done.stderr) == (0, "")
