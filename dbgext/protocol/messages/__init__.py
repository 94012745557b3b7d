"""Every message, declared once. `handlers.py` says which request gets which reply.

A release may add keys, which are then optional. It never renames one: old ranks and old snapshots still use it.
Python 3.10 has no `NotRequired`, so a message with optional keys extends a class of its required ones.
"""
