"""A Llama-style model, SmolLM2: generation, and fine-tuning with LoRA. Run `python -m examples.llama --help`."""
