"""Ranks against operations, from the evidence that the verdict was made of.

`focus` reads from that evidence where the fault is, `families` lines up sibling groups, and `columns` chooses the few
operations that tell the story. `cells` says how far each rank has got in them, `notes` words it, and `build` joins all
that to a `grid`.
"""
