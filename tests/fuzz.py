"""Coverage-guided fuzzing of each parser for a bounded time: `make fuzz`, or `python -m tests.fuzz SECONDS [NAME…]`."""

import os
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["dbgext"]):
    from tests.parsers import SAMPLES

if __name__ == "__main__":
    seconds, *names = sys.argv[1:]
    failed = []
    for parser in (each for each in SAMPLES if each.__name__ in names or not names):
        print(f"== {parser.__name__}", flush=True)
        with tempfile.TemporaryDirectory() as corpus:
            Path(corpus, "sample").write_bytes(SAMPLES[parser])
            if (pid := os.fork()) == 0:  # libFuzzer ends its process.
                limits = [f"-max_total_time={seconds}", "-timeout=20", "-rss_limit_mb=2048", "-verbosity=0"]
                atheris.Setup([sys.argv[0], corpus, "-seed=1", "-print_final_stats=1", *limits], parser)
                atheris.Fuzz()
            failed += [parser.__name__] * bool(os.waitpid(pid, 0)[1])
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
