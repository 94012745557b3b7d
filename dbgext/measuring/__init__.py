"""Measurements that take time or several requests: profiles, samples, clocks, and a straggler's reason."""
