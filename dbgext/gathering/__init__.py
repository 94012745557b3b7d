"""Deciding what to ask next. All waiting is here, and all I/O with the job goes from here through a source."""
