"""What the language models share: the command line, the training loop, sampling and the tokenizer."""
