"""Passes over StableHLO ops."""
