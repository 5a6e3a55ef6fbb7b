"""Each op in NumPy with its bound, written independently of the lowering. It serves only to compare and to test."""
