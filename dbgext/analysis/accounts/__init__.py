"""One verdict from several kinds of file. Each kind is judged alone, and gives an `Account`.

1. `runs` sets apart the accounts that are of another run, or of a moment that the job has left behind.
2. `weighing` picks the account that explains most. A rank's own failure explains a hang, a hang explains a timeout or
   an end from outside, and any of those matters more than the pace. It also finds an account that contradicts that one.
3. `merging` lets the others add their evidence, and settle its suspects. After a contradiction, all are only suspects.
"""
