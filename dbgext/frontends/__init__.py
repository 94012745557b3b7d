"""What the user sits in front of: the command line, the magics, consoles, the dashboard and the Lab panel.

Some verbs of a Job open a frontend, so no frontend imports Job: each is handed one, typed by `verbs.py`.
"""
