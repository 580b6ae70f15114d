"""The ways of choosing tokens."""
