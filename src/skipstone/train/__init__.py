"""Training an EAGLE-3 head on a model's own traffic."""
