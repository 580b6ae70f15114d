"""The server's description of itself: an OpenAPI document, and a page that shows it."""
