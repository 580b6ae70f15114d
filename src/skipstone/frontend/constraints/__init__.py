"""Grammars that the frontend writes for a request: for its tools, and for structural tags."""
