"""The release of dbgext."""

__version__ = "0.1.0"
