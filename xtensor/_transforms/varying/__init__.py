"""`jit(f, varying=...)`: one program for each bucket of sizes. docs/architecture.md describes the steps."""
