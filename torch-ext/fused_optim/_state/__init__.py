"""The state of a parameter: its tensors, its conversions, and checkpoints."""
