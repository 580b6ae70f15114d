"""Skipstone: fast, repeatable LLM inference on CPUs."""
