"""Taking a step: from an optimizer or from lists of tensors to the library."""
