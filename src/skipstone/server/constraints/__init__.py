"""The many ways in which a request asks for a form, as the engine's one `Constraint`."""
