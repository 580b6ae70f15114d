"""The bodies and replies of embedding and reranking. Ollama's are in ollama/embed.py."""
