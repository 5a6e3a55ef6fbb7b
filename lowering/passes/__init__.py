"""Passes, one to a file. Each takes a graph and the plan, and gives a graph. `lowering.pipeline` orders them."""
