"""`--numerics`: reading a few numbers off each step's inputs, loss, gradients and weights.

Each reading is a sum, which is finite only if all its terms are. The sums of a step are noted on a `sheet`, and the
`courier` brings them from the device while the host goes on. Nothing is written to the job's tensors, none of them is
kept alive, and no collective is issued.

`checker` says what is read when, and `hooks` ties it to the job's calls.
"""
