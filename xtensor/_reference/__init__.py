"""Each op in NumPy, independently of the lowering. It exists for comparing and testing only."""
