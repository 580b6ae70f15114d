"""sentence-transformers' files, which say how a model's hidden states become a vector or score."""
