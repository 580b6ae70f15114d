"""Runs an engine on its own thread, and streams its events to callers."""
