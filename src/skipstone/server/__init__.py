"""The HTTP server.

app.py wraps the routes (routes/) in the guards and the access log (http/). A route that generates
names its protocol's body to generate.py, which takes a model from pool/, runs the request through
the frontend, and sends what the protocol's renderer makes of it.
"""
