"""OpenAI's Responses API: a chat as a list of items, which the server may store."""
