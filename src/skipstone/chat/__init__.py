"""Chat templates, which make prompts; and parsers for the reasoning and tool calls of replies."""
