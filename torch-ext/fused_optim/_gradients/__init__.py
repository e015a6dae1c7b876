"""Gradients in host memory."""
