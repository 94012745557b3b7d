"""What both ends of a pdb console agree on."""

from enum import Enum

LEASE_S = 15.0  # A console that nobody polls for this long is closed, and its rank resumes.


class Mode(str, Enum):
    BREAKING = "breaking"  # A stop is queued.
    STOPPED = "stopped"
    INSPECTING = "inspecting"  # The rank is blocked in a call, and is looked at from another thread.
    RUNNING = "running"
    CLOSED = "closed"
