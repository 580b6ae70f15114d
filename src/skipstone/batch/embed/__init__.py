"""Embedding a file: `texts` reads it, `run` embeds it into a `journal`, and `output` writes it."""
