"""What these jobs share. Each has a healthy twin, which is the same script with the argument `healthy`."""

import itertools
import os
import sys

import torch

rank = int(os.environ["RANK"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
is_broken = "healthy" not in sys.argv
FAULTY_STEP = 5


def ready():
    print("READY", flush=True)


def steps():
    """For ever, at 50 ms of the device's time each."""
    for step in itertools.count():
        if step == FAULTY_STEP:
            ready()
        torch.cuda._sleep(5 * 10**7)
        yield step
