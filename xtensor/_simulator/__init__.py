"""Runs the kernels that XLA compiles for CUDA, on the CPU.

The meaning of each instruction and call comes from NVIDIA's and XLA's documents. It never comes from xtensor's
lowering, which the simulator checks.
"""
