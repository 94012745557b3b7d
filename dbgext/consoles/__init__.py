"""The client of a pdb console on a rank, and its two faces: a terminal and a notebook."""
