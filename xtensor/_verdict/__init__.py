"""Decides whether two runs of a function agree, and finds the op where they first differ."""
