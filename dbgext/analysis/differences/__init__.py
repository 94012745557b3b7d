"""Where the ranks differ: in their stacks, their collectives and their settings."""
