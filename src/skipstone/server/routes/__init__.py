"""One module for each group of routes. Each has a `ROUTES` list, which `app` collects."""
