"""Signals by Linux's numbers, since that is where jobs run. The client may be elsewhere."""

from enum import IntEnum


class Signal(IntEnum):
    SIGHUP = 1
    SIGINT = 2
    SIGQUIT = 3
    SIGILL = 4
    SIGTRAP = 5
    SIGABRT = 6
    SIGBUS = 7
    SIGFPE = 8
    SIGKILL = 9
    SIGUSR1 = 10
    SIGSEGV = 11
    SIGUSR2 = 12
    SIGPIPE = 13
    SIGALRM = 14
    SIGTERM = 15
    SIGXCPU = 24
    SIGXFSZ = 25


def signal_name(number: int) -> str:
    return next((each.name for each in Signal if each == number), f"signal {number}")
