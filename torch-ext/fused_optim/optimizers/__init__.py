"""A module for each optimizer, with its class and its function."""
