"""Finding, downloading and reading a model's files."""
