"""Speculation: guessing tokens, and deciding which guesses are worth a row of the next pass."""
