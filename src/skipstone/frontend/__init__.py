"""The layer between every caller and the engine. It knows no wire protocol and nothing of HTTP.

A caller fills in a `ChatRequest` or a `CompletionRequest` (request.py). `prepare` (prepare.py)
renders the chat template, tokenizes, builds the constraint and checks the result, which is a
`Generation` (generation.py). Running that gives a stream of typed events (events.py).
"""
