"""Following a job over time: the watcher, the dashboard, and what the JupyterLab panel shows."""
