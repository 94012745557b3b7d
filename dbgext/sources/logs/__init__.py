"""From a log's bytes to the few lines that matter: `blocks`, then `sieve`, which uses `cue_index` and `floods`.

`reports` reads the text of py-spy, the debug server and RAS.
"""
