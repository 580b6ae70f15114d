"""The soak: every feature at once, for long enough to show wrong replies and leaks."""
