"""What the verbs return: a frame, the failures, and a view for each kind of display."""
