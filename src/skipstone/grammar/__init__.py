"""Constraints, compiled by llguidance into the parsers that the engine asks for."""
