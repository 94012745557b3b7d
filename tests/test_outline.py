"""What the sidecar reads in a source file: the blocks around a line, and the loops that only wait."""

import os

import pytest

from dbgext.sidecar.source_lines import add_source_lines


def frame_at_mark(tmp_path, source, newline="\n", encoding="utf-8"):
    path = tmp_path / "train.py"
    path.write_text(source, encoding, newline=newline)
    line = next(number for number, text in enumerate(source.splitlines(), 1) if "# here" in text)
    add_source_lines([frame := {"function": "f", "file": str(path), "line": line}], os.getpid())
    return frame


@pytest.mark.parametrize(
    ("loop", "via"),
    [
        ("while not os.path.exists(done):\n  time.sleep(1)  # here", "file"),
        ("while not done.is_file():\n  pass  # here", "file"),
        ("while len(glob.glob(pattern)) < size:\n  log.info('waiting')\n  sleep(1)  # here", "file"),
        ("for _ in range(600):\n  if Path(x).exists():\n    break\n  time.sleep(1)  # here", "file"),
        ("while True:\n  try:\n    open(x).read()\n    break\n  except OSError:\n    time.sleep(1)  # here", "file"),
        ("def ready():\n  return os.path.isfile(x)\nwhile not ready():\n  time.sleep(1)  # here", "file"),
        ("while True:\n  try:\n    return torch.load(x)\n  except FileNotFoundError:\n    sleep(1)  # here", "file"),
        ("while True:\n  try:\n    return connect(url)\n  except OSError:\n    sleep(1)  # here", "condition"),
        ("while not store.check([key]):\n  time.sleep(1)  # here", "key"),
        ("while int(self.store.add('n', 0)) < size:\n  time.sleep(1)  # here", "key"),
        (
            "while True:\n  try:\n    fcntl.flock(f, NB)\n    break\n  except OSError:\n    time.sleep(1)  # here",
            "lock",
        ),
        ("while not server.is_up():\n  time.sleep(1)  # here", "condition"),
        ("while not self.loaded:\n  time.sleep(1)  # here", "condition"),
        ("while True:\n  time.sleep(1)  # here", None),
        ("while time.time() < end:\n  time.sleep(1)  # here", None),
        ("while count < 100:\n  count += 1\n  time.sleep(1)  # here", None),
        ("for _ in range(100):\n  time.sleep(1)  # here", None),
        ("while not os.path.exists('stop'):\n  time.sleep(1)  # here\n  dist.all_reduce(x)", None),
        ("while not os.path.exists(done):\n  def later():\n    time.sleep(1)  # here", None),
    ],
)
def test_a_loop_is_a_poll_only_if_it_does_nothing_else(tmp_path, loop, via):
    assert frame_at_mark(tmp_path, loop).get("poll", {}).get("via") == via


def test_a_poll_names_its_variables_and_the_line_that_writes_its_file(tmp_path):
    source = "torch.save(x, 'x.pt')\nopen(self.done, 'w')\nwhile not os.path.exists(self.done):\n  sleep(1)  # here"
    poll = frame_at_mark(tmp_path, source)["poll"]
    assert (poll["variables"], poll["writer"]) == (["self.done"], 2)


NESTED = """if outer:
  def f():
    for step in steps:
      try:
        pass
      except OSError:
        if rank == 0:
          pass
        else:
          barrier()  # here
        raise
"""


@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig")])
def test_blocks_are_those_of_the_lines_own_function(tmp_path, newline, encoding):
    expected = [("for", 3, "for step in steps"), ("reraise", 6, "except OSError"), ("else", 7, "if rank == 0")]
    assert frame_at_mark(tmp_path, NESTED, newline, encoding)["blocks"] == expected


def test_a_file_that_no_longer_parses_still_gives_its_line(tmp_path):
    frame = frame_at_mark(tmp_path, "def (:\nbarrier()  # here")
    assert (frame["code"], "blocks" in frame) == ("barrier()  # here", False)
