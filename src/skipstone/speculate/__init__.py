"""Speculative decoding: guessing tokens, and deciding which get a row of the next pass."""
