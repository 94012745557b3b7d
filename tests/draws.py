"""How many random cases a test draws. DRAWS multiplies them all: `make check` takes a tenth, and a search many more."""

import math
import os
import random


def draws(usual):
    return math.ceil(usual * float(os.environ.get("DRAWS", "1")))


def some_of(cases):
    """All of them, unless DRAWS is under 1."""
    return random.Random(0).sample(list(cases), min(draws(len(cases)), len(cases)))
