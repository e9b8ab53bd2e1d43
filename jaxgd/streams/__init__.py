"""Rows that are not all in this process's memory: batches, other processes, and checkpoints of their sums."""
