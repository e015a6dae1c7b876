"""Stepping parameters during backward."""
