"""The live state of a parameter: which tensors it has, and how they are made and converted."""
