"""The file format that runs of functions, conformance runs and exported programs are stored in."""
