"""Log-probabilities in the three shapes that clients read."""

from collections.abc import Iterable, Sequence

from skipstone.server.http.wire import Json
from skipstone.text.tokenizer import Tokenizer
from skipstone.types import TokenLogprob


def chat_logprobs(tokenizer: Tokenizer, entries: Iterable[TokenLogprob]) -> Json:
    def token(token_id: int, logprob: float) -> Json:
        return {
            "token": tokenizer.token_text(token_id),
            "logprob": logprob,
            "bytes": list(tokenizer.token_bytes(token_id)),
        }

    content = [
        token(entry.token_id, entry.logprob) | {"top_logprobs": [token(*top) for top in entry.top]}
        for entry in entries
    ]
    return {"content": content}


def completion_logprobs(
    tokenizer: Tokenizer,
    token_ids: Sequence[int],
    entries: Sequence[TokenLogprob | None],
    offsets: list[int],
    alternatives: int,
) -> Json:
    def top(entry: TokenLogprob) -> dict[str, float]:
        # The token itself is always listed. Where two ids read alike the likelier one stays, as
        # scorers take the largest value here for the greedy choice.
        by_text: dict[str, float] = {}
        for token_id, logprob in (*entry.top[:alternatives], (entry.token_id, entry.logprob)):
            by_text.setdefault(tokenizer.token_text(token_id), logprob)
        return by_text

    return {
        "tokens": [tokenizer.token_text(token_id) for token_id in token_ids],
        "token_logprobs": [None if entry is None else entry.logprob for entry in entries],
        "top_logprobs": [None if entry is None else top(entry) for entry in entries],
        "text_offset": offsets,
    }


def prompt_logprobs(
    tokenizer: Tokenizer, entries: Iterable[TokenLogprob | None], alternatives: int
) -> list[Json | None]:
    """vLLM's shape: for each position, a map from token id. The prompt's own token is first."""

    def by_id(entry: TokenLogprob) -> Json:
        ranked = {entry.token_id: (entry.logprob, entry.rank)}
        for rank, (token_id, logprob) in enumerate(entry.top[:alternatives], start=1):
            ranked.setdefault(token_id, (logprob, rank))
        return {
            str(token_id): {
                "logprob": logprob,
                "rank": rank,
                "decoded_token": tokenizer.token_text(token_id),
            }
            for token_id, (logprob, rank) in ranked.items()
        }

    return [None if entry is None else by_id(entry) for entry in entries]
