"""What Muon does between its two passes, and how it sorts a model."""
