"""The sides of a comparison, which run graphs on NumPy arrays, and the traced function that they run."""
