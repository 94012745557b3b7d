"""What goes wrong while a job runs on.

`leaks` and `slowing` need only a rank's history. `nonfinite`, `drift` and `batches` need `--numerics`. `bands` lays a
history out for drawing, and `agreement` judges the digests of `compare`.
"""
