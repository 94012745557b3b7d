"""A verdict from the events of logs. In the order in which to read it:

1. `runs` keeps the last run of one job, which `attempts` finds within a file.
2. `identities` says which global rank each pid, local rank and task is.
3. `last_words` keeps the errors that were not survived, and `facts` sorts all that is left by rank.
4. `verdict` asks what came first: a rank's own end (`failures`), a timeout (`timeouts`, `mismatches`), or an end from
   outside. `stacks`, `ras` and `machines` add what other tools saw.
"""
