"""Saving and loading: checkpoints of every format, and those of other libraries."""
