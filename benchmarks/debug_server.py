"""Stacks of 10,000 simulated ranks of torch's debug server, beside torch's own fan-out."""

import functools
import statistics
import sys

from benchmarks.timing import conclude, report, scratch_jobs, seconds
from dbgext.protocol.wire import format_message
from tests import large_jobs
from tests.simulated_ranks import PER_HOST, address_of, loopback_listeners, run_until_stdin_closes, serve, serving

SIZE, ODD = 10_000, 4_322


@functools.cache
def _frames(is_odd):
    frames = large_jobs.ELSEWHERE if is_odd else large_jobs.WAITING
    return "".join(f'  File "{f["file"]}", line {f["line"]} in {f["function"]}\n' for f in reversed(frames))


def traceback_of(rank):
    """About 4 KB of faulthandler's text, with thread ids of the rank's own."""
    helper = '  File "/usr/lib/python3.11/threading.py", line 327 in wait\n' * 5
    threads = [helper] * 3 + [_frames(rank == ODD)]
    return "".join(
        f"Thread 0x{0x7F0000000000 + rank * 8 + n:016x} (most recent call first):\n{t}\n" for n, t in enumerate(threads)
    )


def serve_ranks(hung_every):
    def handle(rank, _connection, request):
        if hung_every and rank % hung_every == 1:
            return None
        body = traceback_of(rank) if request[0].start[1].startswith("/handler/dump_traceback") else "pong"
        return format_message("HTTP/1.1 200 OK", {}, body.encode())

    listeners = loopback_listeners(PER_HOST)
    print(*(listener.getsockname()[1] for listener in listeners))
    run_until_stdin_closes(lambda: serve(listeners, handle))


def urls_from(lines):
    ports = lines[0].split()
    return [f"http://{address_of(rank // PER_HOST)}:{ports[rank % PER_HOST]}" for rank in range(SIZE)]


def main():
    from torch.distributed.debug._frontend import fetch_aiohttp

    import dbgext.job

    def ours(urls, timeout):
        stacks = dbgext.connect(urls, timeout).stacks()
        assert str(stacks).startswith(f"Rank {ODD} is at data.py:77")
        return stacks

    def torchs(urls, timeout):
        return [
            reply.status_code == 200 for reply in fetch_aiohttp([f"{u}/handler/dump_traceback" for u in urls], timeout)
        ]

    with scratch_jobs(), serving("benchmarks.debug_server", 0) as lines:
        urls = urls_from(lines)
        assert ours(urls, 60).df["rank"].nunique() == SIZE
        turns = [(seconds(lambda: ours(urls, 60)), seconds(lambda: torchs(urls, 120))) for _ in range(3)]
        our_time, their_time = map(statistics.median, zip(*turns, strict=True))
        figure = f"{our_time:.2f} s against {their_time:.1f} s, {their_time / our_time:.1f}×"
        report("stacks of 10,000 debug servers, against fetch_aiohttp", figure, "8×", their_time >= 8 * our_time)

    with scratch_jobs(), serving("benchmarks.debug_server", 2) as lines:
        urls, hung, results = urls_from(lines), set(range(1, SIZE, 2)), []
        took = seconds(lambda: results.append(ours(urls, 5)))
        wrong = len(hung ^ set(results[0].failures)) + len(hung ^ set(range(SIZE)) ^ set(results[0].df["rank"]))
        theirs = sum(is_ok == (rank in hung) for rank, is_ok in enumerate(torchs(urls, 5)))
        figure = f"{took:.1f} s, {wrong} misreported (fetch_aiohttp: {theirs:,})"
        report("the same, half of them hung, timeout 5 s", figure, "none, under 20 s", not wrong and took < 20)


if __name__ == "__main__":
    serve_ranks(int(sys.argv[1])) if sys.argv[1:] else main()
    conclude()
