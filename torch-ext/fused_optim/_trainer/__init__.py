"""Works with transformers' Trainer, without importing it."""
