"""The entry points for comparing: `compare`, `record`, `check_grads` and the state of the pytest plugin."""
