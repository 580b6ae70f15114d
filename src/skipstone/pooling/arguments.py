"""The arguments of the Python APIs' `embed` and `score`, as requests."""

from collections.abc import Iterable, Mapping, Set
from numbers import Integral
from typing import Any

from skipstone.errors import RequestError
from skipstone.pooling.requests import EmbedRequest, ScoreRequest, Truncation

_EMBED_OPTIONS = ("prompt", "prompt_name", "dimensions", "normalize", "truncate")
_SCORE_OPTIONS = ("instruction", "activation", "truncate")


def embed_request(texts: object, options: Mapping[str, Any]) -> tuple[EmbedRequest, bool]:
    """The request, and whether the caller gave a list."""
    listed, many = _text_list("texts", texts)
    return EmbedRequest(texts=listed, **_fields(options, _EMBED_OPTIONS)), many


def score_request(query: object, documents: object, options: Mapping[str, Any]) -> ScoreRequest:
    pairs = pair_up(_text_list("query", query)[0], _text_list("documents", documents)[0])
    return ScoreRequest(pairs=pairs, **_fields(options, _SCORE_OPTIONS))


def _text_list(name: str, given: object) -> tuple[list[Any], bool]:
    """The texts, and whether there were several. One text is a string or a list of token ids."""
    if isinstance(given, str):
        return [given], False
    if isinstance(given, bytes | bytearray | Mapping | Set) or not isinstance(given, Iterable):
        raise RequestError(
            f"`{name}` must be a text or a list of texts, not {type(given).__name__}.", name
        )
    if hasattr(given, "columns"):  # Iterating over a data frame gives its columns' names.
        raise RequestError(
            f'`{name}` is a whole table. Give its column of texts, as in table["text"].', name
        )
    items = list(given)
    return ([items], False) if items and isinstance(items[0], Integral) else (items, True)


def pair_up(queries: list[Any], documents: list[Any]) -> list[tuple[str, str]]:
    """One query goes with every document, and several go with the documents in order."""
    if len(queries) == 1:
        return [(queries[0], document) for document in documents]
    if len(queries) != len(documents):
        raise RequestError(
            f"There are {len(queries)} queries for {len(documents)} documents. Give one query, or "
            "one for each document.",
            "query",
        )
    return list(zip(queries, documents, strict=True))


def _fields(options: Mapping[str, Any], known: tuple[str, ...]) -> dict[str, Any]:
    for name in sorted(options.keys() - known):
        raise RequestError(f"There is no option `{name}`. Choose from {', '.join(known)}.", name)
    fields = dict(options)
    if isinstance(size := fields.get("dimensions"), Integral) and not isinstance(size, bool):
        fields["dimensions"] = int(size)  # It may be NumPy's.
    truncation = _truncation(fields.pop("truncate", False))
    return {**fields, "truncation": truncation}


def _truncation(truncate: object) -> Truncation | None:
    if isinstance(truncate, bool):
        return Truncation() if truncate else None
    if not isinstance(truncate, Integral):
        raise RequestError(
            f"`truncate` must be True, False or a number of tokens, not {truncate!r:.40}.",
            "truncate",
        )
    return Truncation(max_tokens=int(truncate))
