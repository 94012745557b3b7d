"""A hard large job. `layout.py` is its program, which `model.py` simulates and `train.py` runs on emulated NCCL.

`python -m tests.mesh` runs it at its smallest size, and writes what the tests hold the simulation against.
"""
