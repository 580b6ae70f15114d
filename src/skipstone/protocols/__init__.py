"""Wire protocols, each a parser and a renderer over the frontend. None of this imports HTTP.

base.py is the contract. A protocol is a folder, such as openai/, and the server gives it its routes
in a module of server/routes/. `skipstone batch` uses the same parsers and renderers in process.
"""
