"""What a finished request cost, over all of its prompts."""

from collections.abc import Sequence

from skipstone.types import Request, Usage


class Summary:
    """Prompts of one request overlap, so a phase runs from its first start to its last end."""

    def __init__(
        self,
        requests: Sequence[Request],
        usages: Sequence[Usage],
        *,
        setup_s: float,
        reasoning_tokens: int,
    ) -> None:
        self.usages = usages
        self.prompt_tokens = sum(usage.prompt_tokens for usage in usages)
        self.cached_tokens = sum(usage.cached_tokens for usage in usages)
        self.completion_tokens = sum(usage.completion_tokens for usage in usages)
        self.reasoning_tokens = reasoning_tokens
        self.hidden_states_path: str | None = None

        firsts = [usage.queue_s + usage.prefill_s for usage in usages]
        end = max(first + usage.decode_s for first, usage in zip(firsts, usages, strict=True))
        self.ttft_s = setup_s + min(firsts)
        self.queue_s = min(usage.queue_s for usage in usages)
        self.prefill_s = max(firsts) - self.queue_s
        self.decode_s = end - min(firsts)
        # Each sequence's first token comes out of the prefill, and takes none of the decode time.
        decoded = self.completion_tokens - sum(map(sampled_sequences, requests))
        self.decode_tokens_per_s = decoded / self.decode_s if decoded > 0 and self.decode_s else 0.0


def sampled_sequences(request: Request) -> int:
    """How many sequences a request's usage counts."""
    return max(request.params.n, request.params.best_of or 1)
