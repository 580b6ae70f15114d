"""A client for any OpenAI-compatible server, and for those that export hidden states."""

from skipstone.client.errors import APIError, InvalidResponseError
from skipstone.client.hidden_states import (
    extract_output,
    generate_hidden_states,
    generate_hidden_states_async,
)
from skipstone.client.http import AsyncOpenAIClient, OpenAIClient
from skipstone.client.result import Result
from skipstone.client.retries import with_retries

__all__ = [
    "APIError",
    "AsyncOpenAIClient",
    "InvalidResponseError",
    "OpenAIClient",
    "Result",
    "extract_output",
    "generate_hidden_states",
    "generate_hidden_states_async",
    "with_retries",
]
