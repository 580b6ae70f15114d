"""Reading checkpoints, and describing each architecture as a graph."""
