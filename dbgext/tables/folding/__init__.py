"""A large job as a small one that has the same waits.

Ranks of one kind that stand alike towards their groups, their peers and all that they wait for are one *class*.
Sibling groups whose members stand alike are one *family*. A folded look has the rows of each class's lowest rank, its
*stand-in*, and a group for each family. So the analysis costs what a job of that many ranks would.

1. `roll.py` says whose answer describes each rank.
2. `traits.py` takes from those answers what can tell ranks apart.
3. `partition.py` finds the classes and families, with `wait_chains.py`. Only this step has arrays of all ranks.
4. `copies.py` makes the rows. With a class for each rank, it makes the unfolded look.
"""
