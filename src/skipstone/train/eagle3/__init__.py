"""The second stage: the EAGLE-3 head in torch, and its training."""
