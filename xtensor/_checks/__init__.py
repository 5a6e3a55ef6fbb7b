"""Deferred checks: what a program has checked at run time, carried to whatever reads its results."""
