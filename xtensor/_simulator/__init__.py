"""Runs the kernels that XLA compiles for CUDA, on the CPU.

Its meanings come from NVIDIA's and XLA's documents, never from xtensor's lowering, which it checks.
"""
