"""Prints a graph of StableHLO nodes as a module."""
