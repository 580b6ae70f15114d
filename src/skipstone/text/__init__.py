"""Text to tokens and back: the tokenizer, incremental detokenising and stop matching."""
