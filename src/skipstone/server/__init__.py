"""The OpenAI-compatible HTTP server.

A route reads its body (`body`), turns it into core requests off the event loop, and hands them to
a `Reply` with a renderer of chunks. The reply streams those chunks, or folds them into one object.
"""
