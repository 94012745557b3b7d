"""Whether a job stands still, and because of whom. Read it in this order:

1. Facts. `facts.py` says what is known of each rank and how well, with `../stances.py` for what a thread is doing.
2. Actors. `waits.py` says what each rank's thread and stream wait for, `outside.py` who can end a wait
   outside torch, and `helpers.py` follows a blocked thread to the threads and children behind it. `operations.py` finds
   who holds up each operation, and `disagreements.py`, with `pipelines.py`, the operations that can never match.
3. One graph. `graph.py` joins actors and operations, and `faults.py` takes its roots and cycles. `doubts.py` says when
   a root is only a suspect.
4. Time. `pace.py` says how long each fault may last, and `assessment.py` runs the four steps on a look.

A new kind of bug is a fact in 1, or a wait in 2. `network.py` explains a fault for which no rank is to blame.
"""
