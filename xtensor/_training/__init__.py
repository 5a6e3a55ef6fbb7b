"""What a training loop needs around its step: input, memory figures and profiles."""
