"""Back ends run a model's passes for the engine."""
