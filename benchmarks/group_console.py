"""A console on many real ranks beside a console on one, and `eval --fetch` beside the same bytes over a bare socket."""

import socket
import threading

import numpy as np

from benchmarks.timing import conclude, median_seconds, report, scratch_jobs, seconds

JOB = """
dist.init_process_group("gloo")
rank, bug_at = dist.get_rank(), -1
large = torch.arange(16_000_000, dtype=torch.float32) if rank < 4 else None
print("READY", flush=True)
for step in range(10**9):
    flag = torch.ones(1)
    dist.all_reduce(flag)
    time.sleep(0.2 * os.path.exists("rest"))
    if step == bug_at and rank == 1:
        pass
"""
STATEMENTS_IN_A_STEP = 5
SIZE = 64_000_000


def bare_socket():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as sender:
        receiver, _ = server.accept()
        with receiver:
            thread = threading.Thread(target=sender.sendall, args=[bytes(SIZE)])
            thread.start()
            assert receiver.recv_into(np.empty(SIZE, np.uint8), SIZE, socket.MSG_WAITALL) == SIZE
            thread.join()


def step_and_diverge(job, count):
    with job.console(0) as pdb:
        alone = median_seconds(lambda: pdb.run("p step"), 100)
    with job.console("all") as pdb:
        pdb.run("")
        outputs = []
        took = median_seconds(lambda: outputs.append(pdb.run("n")), 100)
        assert all(output.startswith(f"[0-{count - 1}] > ") and output.count("\n") == 2 for output in outputs), outputs
        figure = f"{took * 1000:.0f} ms, {took / alone:.1f}× a command on one rank"
        report(f"`n` on {count} ranks", figure, "under 200 ms", took < 0.2)
        pdb.run("bug_at = step + 100")
        took = seconds(lambda: outputs.append(pdb.run("diverge")))
        assert "rank 1 goes to" in outputs[-1], outputs[-1]
        print(f"`diverge` on {count} ranks: {100 * STATEMENTS_IN_A_STEP / took:.0f} statements a second", flush=True)


def fetch(job):
    peer = median_seconds(bare_socket, 7)
    for expression, ranks in (("large", [0]), ("large[:4_000_000]", [0, 1, 2, 3])):
        fetched = job.eval(expression, ranks, fetch=True)
        assert sum(array.nbytes for array in fetched.values()) == SIZE
        assert all(np.array_equal(array, np.arange(len(array))) for array in fetched.values())
        took = median_seconds(lambda: job.eval(expression, ranks, fetch=True), 7)  # noqa: B023
        figure = f"{SIZE / took / 1e6:.0f} MB/s, {took / peer:.1f}× the time of a bare socket"
        report(f"64 MB fetched from {len(ranks)} of 4 ranks", figure, "200 MB/s", SIZE / took >= 200e6)


def main():
    for count in (4, 16):
        with scratch_jobs() as jobs:
            job = jobs.start(JOB, count).wait_for_ranks("READY", count).connect()
            step_and_diverge(job, count)
            if count == 4:
                (jobs.folder / "rest").touch()  # Ranks that spin would take both cores.
                fetch(job)


if __name__ == "__main__":
    main()
    conclude()
