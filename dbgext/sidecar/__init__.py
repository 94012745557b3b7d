"""Beside the rank: the only network listener. Standard library only, and small."""
