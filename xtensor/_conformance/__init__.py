"""Runs every op over edge values, and compares the records of two such runs."""
