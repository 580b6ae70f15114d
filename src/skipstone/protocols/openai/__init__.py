"""OpenAI's completions, chat completions and Responses API, with vLLM's extensions."""
