"""The models that a server has loaded, and those that it may load."""
