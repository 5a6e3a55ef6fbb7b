"""Runs every op over edge values on one side, holds it to the reference, and records the results."""
