"""The second IR: its ops, the builder that expansions use, and the printer."""
