"""Encoders: graphs in which every row of a sequence sees all of it, and which keep no state."""
