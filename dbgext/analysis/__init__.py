"""Pure functions on frames. Nothing here reads a clock, a file or a socket."""
