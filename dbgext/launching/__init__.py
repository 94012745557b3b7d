"""Starting things: a job under dbgext, sidecars beside a running one, and the demos. Standard library only."""
