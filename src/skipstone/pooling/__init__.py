"""Models that answer a text with numbers, and generate nothing: embedders and rerankers."""
