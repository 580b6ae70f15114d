"""A pooling model: checks and tokenizes requests, and turns its network's rows into answers."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Literal, Protocol

import numpy as np

import skipstone._core as _core
from skipstone.backends.protocol import Floats
from skipstone.checkpoint.sentence.pipeline import Pipeline
from skipstone.engine.checks import check_token_ids
from skipstone.errors import ModelError, RequestError
from skipstone.pooling.base import Pause, Pooler, PoolingInfo, PoolingJob, TokenizedText
from skipstone.pooling.requests import EmbedRequest, ScoreRequest, Text, Truncation
from skipstone.pooling.templates import Template, tokenize_rendered
from skipstone.pooling.tokenizing import Limit, TextError, TextTokenizer, Tokens

# Every model has these two prompts, which may be empty. Each is the first of its names there is.
_USUAL_PROMPTS = {"query": ("query",), "document": ("document", "passage", "corpus")}


class Network(Protocol):
    """An encoder, or a decoder with a pooling head."""

    vocab_size: int
    normalizes: bool  # Whether its rows are still to be normalized.

    def run(self, texts: Sequence[TokenizedText], pause: Pause | None) -> Floats: ...

    def ops_started(self) -> int: ...

    def close(self) -> None: ...


class PoolingModel(Pooler):
    def __init__(
        self,
        info: PoolingInfo,
        folder: Path,
        pipeline: Pipeline,
        tokenizer: TextTokenizer,
        template: Template | None,
        network: Network,
    ) -> None:
        self.info, self.folder, self.tokenizer = info, folder, tokenizer.tokenizer
        self._pipeline, self._texts, self._template = pipeline, tokenizer, template
        self._network = network
        self._prompts = dict(pipeline.prompts)
        for name, spellings in _USUAL_PROMPTS.items():
            self._prompts[name] = next(filter(None, map(pipeline.prompts.get, spellings)), "")

    def prepare(self, request: EmbedRequest | ScoreRequest) -> PoolingJob:
        if isinstance(request, ScoreRequest):
            return self._prepare_scores(request)
        if self.info.task != "embed":
            raise RequestError(
                "This model is a reranker, which scores pairs of texts and gives no embeddings. "
                "Choose an embedding model, such as sentence-transformers/all-MiniLM-L6-v2.",
                "model",
            )
        return self._prepare_vectors(request)

    def run(self, texts: Sequence[TokenizedText], pause: Pause | None = None) -> Floats:
        rows = np.ascontiguousarray(self._network.run(texts, pause)[:, : self.info.width])
        if not np.isfinite(rows).all():
            raise ModelError(
                "The model gave a value that is not a number. Its weights may be damaged: download "
                "it again."
            )
        return rows

    def ops_started(self) -> int:
        return self._network.ops_started()

    def close(self) -> None:
        self._network.close()

    def _prepare_vectors(self, request: EmbedRequest) -> PoolingJob:
        width = self.info.width
        dimensions = width if request.dimensions is None else request.dimensions
        if type(dimensions) is not int or not 0 < dimensions <= width:
            raise RequestError(
                f"`dimensions` must be from 1 to this model's {width}, not {dimensions!r:.40}.",
                "dimensions",
            )
        normalize = _switch("normalize", request.normalize, self._network.normalizes)
        special = _switch("add_special_tokens", request.add_special_tokens, True)
        limit = self._limit(request.truncation, "texts")
        texts = self._tokenize(request.texts, self._prompt(request), limit, special)
        return PoolingJob(texts=texts, finish=partial(_vectors, dimensions, normalize))

    def _prepare_scores(self, request: ScoreRequest) -> PoolingJob:
        limit, pairs = self._limit(request.truncation, "pairs"), request.pairs
        sigmoid = _switch("activation", request.activation, self._pipeline.sigmoid)
        _check_texts("pairs", ((index, text) for index, pair in enumerate(pairs) for text in pair))
        instruction = _prompt_text("instruction", request.instruction, limit)
        if instruction and not (self._template and self.info.task == "score"):
            raise RequestError(
                "This model's input has no place for an `instruction`. Leave it out, or put it in "
                "the query.",
                "instruction",
            )
        if self.info.task == "embed":
            return self._prepare_cosines(pairs, limit)
        prompt = instruction or self._pipeline.default_prompt
        if self._template:
            texts = tokenize_rendered(self._texts, self._template, prompt, pairs, limit)
        else:
            queries = self._texts.read([pair[0] for pair in pairs], limit, prompt)
            documents = self._texts.read([pair[1] for pair in pairs], limit)
            both = enumerate(zip(queries, documents, strict=True))
            texts = [self._texts.pair(index, *pair, limit) for index, pair in both]
        return PoolingJob(texts=self._runnable(texts, limit), finish=partial(_scores, sigmoid))

    def _prepare_cosines(self, pairs: Sequence[tuple[str, str]], limit: Limit) -> PoolingJob:
        """Each distinct query and document runs once."""
        texts: list[TokenizedText] = []
        rows = []
        for side, name in enumerate(_USUAL_PROMPTS):
            prompt = self._prompts[name] or self._pipeline.default_prompt
            column = [pair[side] for pair in pairs]
            tokenized = dict(zip(column, self._tokenize(column, prompt, limit, True), strict=True))
            row_of = {text: row for row, text in enumerate(tokenized, len(texts))}
            rows.append([row_of[text] for text in column])
            texts += tokenized.values()
        pair_rows = list(zip(*rows, strict=True))
        return PoolingJob(texts=texts, finish=partial(_cosines, pair_rows), pair_rows=pair_rows)

    def _tokenize(
        self, texts: Sequence[Text], prompt: str, limit: Limit, special: bool
    ) -> list[TokenizedText]:
        given = {
            index: self._from_ids(index, text, limit)
            for index, text in enumerate(texts)
            if not isinstance(text, str)
        }
        # An empty text stands in for token ids, so that an error gives the right index.
        strings = [text if isinstance(text, str) else "" for text in texts]
        _check_texts(limit.param, enumerate(strings))
        made = (
            self._from_strings(strings, prompt, limit, special) if len(given) < len(texts) else []
        )
        ordered = [given.get(index) or made[index] for index in range(len(texts))]
        return self._runnable(ordered, limit)

    def _from_strings(
        self, texts: Sequence[str], prompt: str, limit: Limit, special: bool
    ) -> list[TokenizedText]:
        tokenizer, pooling = self._texts, self._pipeline.pooling
        if self._template:
            items = [(text,) for text in texts]
            return tokenize_rendered(tokenizer, self._template, prompt, items, limit)
        prompt_tokens = len(tokenizer.encode([prompt])[0]) if prompt else 0
        shared = prompt_tokens + len(tokenizer.before) * special if prompt else 0
        if prompt:
            limit.room_beside(shared + len(tokenizer.after) * special, prompt_tokens)
        unpooled = shared if pooling and not pooling.include_prompt else 0
        results = []
        for index, text in enumerate(tokenizer.read(texts, limit, prompt)):
            ids = tokenizer.single(index, text, limit, special=special, prompt_tokens=prompt_tokens)
            results.append(TokenizedText(ids, None, min(unpooled, len(ids) - 1), shared))
        return results

    def _from_ids(self, index: int, given: Sequence[int], limit: Limit) -> TokenizedText:
        size, tokenizer = self._network.vocab_size, self._texts
        if isinstance(given, bytes) or not isinstance(given, Iterable):  # Often a missing value.
            raise TextError(limit.param, index, f"must be text, not {type(given).__name__}.")
        try:
            ids = list(check_token_ids(limit.param, given, size))
        except RequestError:
            raise TextError(
                limit.param,
                index,
                f"is neither a string nor a list of this model's token ids, from 0 to {size - 1}. "
                "Send it as a string: some clients tokenize for OpenAI's models unless told not "
                "to, as LangChain is by `check_embedding_ctx_length=False`.",
            ) from None
        start, end = len(tokenizer.before), len(ids) - len(tokenizer.after)
        special = start <= end and ids[:start] + ids[end:] == tokenizer.before + tokenizer.after
        text = Tokens(ids[start:end] if special else ids)
        return TokenizedText(tokenizer.single(index, text, limit, special=special, prompt_tokens=0))

    def _runnable(self, texts: list[TokenizedText], limit: Limit) -> list[TokenizedText]:
        size = self._network.vocab_size
        has_extra_tokens = self.tokenizer.vocab_size > size
        for index, text in enumerate(texts):
            if not text.token_ids:
                reason = "has no tokens. Leave it out, or give it some text."
                raise TextError(limit.param, index, reason)
            if has_extra_tokens and (last := max(text.token_ids)) >= size:
                token = self.tokenizer.token_text(last)
                reason = f"has the token {token!a:.80}, which the model has no row for. Remove it."
                raise TextError(limit.param, index, reason)
        return texts

    def _prompt(self, request: EmbedRequest) -> str:
        name = request.prompt_name
        if request.prompt is not None and name is not None:
            raise RequestError("Give `prompt` or `prompt_name`, not both.", "prompt_name")
        if request.prompt is not None:
            return _prompt_text("prompt", request.prompt, self._limit(None, "texts"))
        if name is None:
            return self._pipeline.default_prompt
        if not isinstance(name, str) or name not in self._prompts:
            names = ", ".join(map(ascii, self._prompts))
            raise RequestError(
                f"This model has no prompt named {name!a:.80}. Choose one of {names:.1000}, or "
                "give the text itself as `prompt`.",
                "prompt_name",
            )
        return self._prompts[name]

    def _limit(self, truncation: Truncation | None, param: Literal["texts", "pairs"]) -> Limit:
        longest = self.info.max_model_len
        if truncation is None:
            return Limit(longest, None, param)
        tokens = longest if truncation.max_tokens is None else truncation.max_tokens
        if type(tokens) is not int or not 0 < tokens <= longest:
            raise RequestError(
                f"Texts can be truncated to between 1 and this model's {longest} tokens, not to "
                f"{tokens!r:.40}.",
                "truncation",
            )
        if truncation.side not in ("left", "right"):
            raise RequestError(
                f'A text can be cut on the "left" or the "right", not {truncation.side!r:.40}.',
                "truncation",
            )
        return Limit(tokens, truncation.side, param)


def _switch(name: str, value: object, default: bool) -> bool:
    if value is not None and not isinstance(value, bool):
        raise RequestError(f"`{name}` must be True or False, not {value!r:.40}.", name)
    return default if value is None else value


def _fault(text: object) -> str | None:
    """Why the tokenizer could not take this."""
    if not isinstance(text, str):
        return f"must be text, not {type(text).__name__}."
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        return (
            f"has half of a surrogate pair, U+{ord(text[error.start]):04X}, at character "
            f"{error.start}. Send valid Unicode text."
        )
    return None


def _check_texts(param: str, indexed: Iterable[tuple[int, object]]) -> None:
    checked = set()  # By identity, since one query may go with thousands of documents.
    for index, text in indexed:
        if id(text) not in checked and (fault := _fault(text)):
            raise TextError(param, index, fault)
        checked.add(id(text))


def _prompt_text(name: str, text: str | None, limit: Limit) -> str:
    """It is tokenized with every text, so its size is checked once, first."""
    if fault := text is not None and _fault(text):
        raise RequestError(f"`{name}` {fault}", name)
    if text and len(text) > (most := limit.usual_chars):
        raise RequestError(
            f"`{name}` has {len(text)} characters, and may have {most}. Shorten it.", name
        )
    return text or ""


def _vectors(dimensions: int, normalize: bool, rows: Floats) -> Floats:
    rows = np.ascontiguousarray(rows[:, :dimensions])
    return _core.normalize_rows(rows) if normalize else rows


def _scores(sigmoid: bool, rows: Floats) -> Floats:
    return (_core.sigmoid_rows(rows) if sigmoid else rows)[:, 0]


def _cosines(pair_rows: Sequence[tuple[int, ...]], rows: Floats) -> Floats:
    units = _core.normalize_rows(rows)
    queries, documents = (units[[pair[side] for pair in pair_rows]] for side in range(2))
    return _core.dot_rows(queries, documents)
