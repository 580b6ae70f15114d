"""`/v1/completions`: continue raw prompts, with no chat template."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from skipstone.errors import RequestError
from skipstone.loaded import LoadedModel
from skipstone.server import logprobs
from skipstone.server.accounting import annotations
from skipstone.server.generation import GenerationBody
from skipstone.server.http.body import doc, read_body
from skipstone.server.http.exchange import hold_model, prepare
from skipstone.server.http.routing import Endpoint
from skipstone.server.http.wire import Json
from skipstone.server.infill import Infill
from skipstone.server.reply import Reply
from skipstone.text.detokenizer import Detokenizer
from skipstone.text.tokenizer import Tokenizer
from skipstone.types import Delta, SamplingParams

DEFAULT_MAX_TOKENS = 16  # OpenAI's, on this route only.
MAX_PROMPTS = 4096
# A reply repeats these for every choice at no cost in passes, so nothing else would bound its size.
MAX_SUFFIX_CHARS = 2**16
MAX_PROMPT_LOGPROBS = 2**22

_TEXT, _IDS = {"type": "string"}, {"type": "array", "items": {"type": "integer"}}
_PROMPT_KINDS = [_TEXT, _IDS, {"type": "array", "items": {"anyOf": [_TEXT, _IDS]}}]


class CompletionBody(GenerationBody, kw_only=True):
    # `_split` checks it, as msgspec cannot tell three kinds of list apart.
    prompt: Annotated[Any, doc("Text, token ids, or a list of either.", anyOf=_PROMPT_KINDS)]
    suffix: Annotated[
        str, doc("What follows: the model fills in the middle if it can, or else it is appended.")
    ] = ""
    echo: Annotated[bool, doc("Start the text and the logprobs with the prompt's.")] = False
    logprobs: Annotated[int | None, doc("Score each token, with this many alternatives.")] = None
    add_special_tokens: Annotated[bool, doc("Let the tokenizer add its BOS to a text.")] = True

    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **GenerationBody.UNSUPPORTED,
        "prompt_embeds": (),
    }
    EXAMPLE: ClassVar[Mapping[str, Any]] = {"prompt": "The capital of France is", "max_tokens": 8}


async def create_completion(http: HttpRequest) -> Response:
    """Continue one prompt or several, with no chat template.

    The reply is OpenAI's `text_completion`, with timings in `mtplx_stats`. Prompt `p` has the
    choices from index `p * n`. Without `max_tokens`, each has at most 16 tokens.
    """
    body = await read_body(http, CompletionBody)
    model = await hold_model(http, body.model)
    return await prepare(http, _prepare, model, body)


def _prepare(model: LoadedModel, body: CompletionBody) -> Reply:
    tokenizer, infill = model.tokenizer, _infill(model, body)
    params = _sampling_params(body, infill)
    guide = body.guide(tokenizer)
    requests, prompts = [], []
    for given in _split(body.prompt):
        ids = _encode(model, body, given, bare=infill is not None)
        if infill:  # Only the prefix may be cut, or the markers would go.
            ids = infill.around(body.truncated(ids, model, params.max_tokens, infill.tokens))
        heal = isinstance(given, str) and not infill and params.max_tokens != 0
        request = body.request(model, ids, params, spelling={}, guide=guide, heal=heal)
        healed = request.grammar.healed.decode() if request.grammar else ""
        echo = ""
        if body.echo:
            as_sent = isinstance(given, str) and len(request.prompt) + bool(healed) == len(ids)
            echo = str(given) if as_sent else tokenizer.decode(request.prompt) + healed
        requests.append(request)
        prompts.append(_Prompt(request.prompt, echo, healed, "" if infill else body.suffix))
    _check_prompt_logprobs(params, prompts)
    return Reply(model, body, requests, _Renderer(tokenizer, body, prompts))


def _infill(model: LoadedModel, body: CompletionBody) -> Infill | None:
    if not body.suffix:
        return None
    model.tokenizer.check(body.suffix, model.max_model_len)
    infill = Infill.of(model.tokenizer, body.suffix, add_special_tokens=body.add_special_tokens)
    if not infill and len(body.suffix) > MAX_SUFFIX_CHARS:
        raise RequestError(
            f"This model only appends a `suffix`, which may have {MAX_SUFFIX_CHARS:,} characters. "
            "Append a longer one in the client.",
            "suffix",
        )
    if infill and body.echo:
        raise RequestError(
            "This model fills in before a `suffix`, which `echo` cannot show. Send only one.",
            "echo",
        )
    return infill


def _sampling_params(body: CompletionBody, infill: Infill | None) -> SamplingParams:
    max_tokens = DEFAULT_MAX_TOKENS if body.max_tokens is None else body.max_tokens
    params = body.sampling_params(max_tokens=max_tokens, logprobs=body.logprobs)
    if body.echo and body.logprobs is not None and body.logprobs >= 0:
        asked = body.prompt_logprobs
        if asked is None or 0 <= asked < body.logprobs:  # A negative one is the engine's to refuse.
            params = replace(params, prompt_logprobs=body.logprobs)
    if infill and not params.ignore_eos:
        params = replace(params, stop_token_ids=[*params.stop_token_ids, *infill.end_ids])
    return params


def _check_prompt_logprobs(params: SamplingParams, prompts: Sequence["_Prompt"]) -> None:
    if params.prompt_logprobs is None:
        return
    count = sum(len(prompt.ids) for prompt in prompts) * params.n * (params.prompt_logprobs + 1)
    if count > MAX_PROMPT_LOGPROBS:
        raise RequestError(
            f"The reply would list {count:,} log-probabilities of prompt tokens, and the most is "
            f"{MAX_PROMPT_LOGPROBS:,}. Ask for fewer prompts, choices or alternatives.",
            "prompt",
        )


def _encode(
    model: LoadedModel, body: CompletionBody, given: str | list[int], *, bare: bool
) -> list[int]:
    if not isinstance(given, str):
        return given
    limit = model.max_model_len if body.truncate_prompt_tokens is None else None
    special = body.add_special_tokens and not bare
    return model.tokenizer.encode(given, add_special_tokens=special, limit=limit)


def _split(prompt: object) -> Sequence[str | list[int]]:
    def is_one(value: object) -> bool:
        return isinstance(value, str) or (
            isinstance(value, list) and all(type(item) is int for item in value)
        )

    batch: Any = [prompt] if is_one(prompt) else prompt
    if isinstance(batch, list) and len(batch) > MAX_PROMPTS:
        raise RequestError(f"`prompt` has over {MAX_PROMPTS:,} prompts. Split the batch.", "prompt")
    if isinstance(batch, list) and all(map(is_one, batch)):
        return batch
    raise RequestError("`prompt` must be text, a list of token ids, or a list of either.", "prompt")


@dataclass(frozen=True)
class _Prompt:
    ids: Sequence[int]
    echo: str  # What each of its choices starts with.
    healed: str  # The end of the text, which `ids` lacks and each choice's first token repeats.
    suffix: str  # What each choice ends with.


class _Offsets:
    """Where each token starts in a text. The tokens of one character share its offset."""

    def __init__(self, detokenizer: Detokenizer, start: int = 0) -> None:
        self._detokenizer = detokenizer
        self._end = start

    def of(self, token_ids: Sequence[int]) -> list[int]:
        offsets = []
        for token_id in token_ids:
            offsets.append(max(0, self._end))
            self._end += len(self._detokenizer.push(token_id))
        return offsets


class _Renderer:
    id_prefix = "cmpl"
    chunk_object = whole_object = "text_completion"

    def __init__(
        self, tokenizer: Tokenizer, body: CompletionBody, prompts: Sequence[_Prompt]
    ) -> None:
        self._tokenizer = tokenizer
        self._body = body
        self._prompts = prompts
        self._opened: set[int] = set()
        self._offsets: dict[int, _Offsets] = {}

    def chunks(self, position: int, delta: Delta) -> list[Json]:
        body, index = self._body, position * (self._body.n or 1) + delta.index
        parts: list[Json] = []
        if index not in self._opened:
            self._opened.add(index)
            if opening := self._open(index, self._prompts[position], delta):
                parts.append(opening)

        part: Json = {"text": delta.text} if delta.text else {}
        part |= annotations(self._tokenizer, delta)
        if body.logprobs is not None:
            offsets = self._offsets[index].of(delta.token_ids)
            part["logprobs"] = logprobs.completion_logprobs(
                self._tokenizer, delta.token_ids, delta.logprobs or (), offsets, body.logprobs
            )
        if body.return_token_ids:
            part["token_ids"] = list(delta.token_ids)
        if part:
            parts.append(part)

        if delta.finish_reason is not None:
            if suffix := self._prompts[position].suffix:
                parts.append({"text": suffix})
            parts.append({"finish_reason": delta.finish_reason, "stop_reason": delta.stop_reason})
        blank = {"index": index, "text": "", "logprobs": None, "finish_reason": None}
        return [{"choices": [blank | part]} for part in parts]

    def whole_choice(self, folded: Json) -> Json:
        return folded

    def _open(self, index: int, prompt: _Prompt, delta: Delta) -> Json:
        """What a choice says of its prompt, before any text of its own."""
        body, tokenizer, entries = self._body, self._tokenizer, delta.prompt_logprobs or ()
        part: Json = {"text": prompt.echo} if body.echo else {}
        if body.logprobs is not None:
            skip = body.skip_special_tokens is not False
            detokenizer = Detokenizer(tokenizer, prompt.ids, skip_special_tokens=skip)
            self._offsets[index] = _Offsets(
                detokenizer, start=len(prompt.echo) - len(prompt.healed)
            )
            if body.echo:
                part["logprobs"] = logprobs.completion_logprobs(
                    tokenizer, prompt.ids, entries, self._echo_offsets(prompt), body.logprobs
                )
        if body.prompt_logprobs is not None:
            part["prompt_logprobs"] = logprobs.prompt_logprobs(
                tokenizer, entries, body.prompt_logprobs
            )
        if body.return_token_ids:
            part["prompt_token_ids"] = list(prompt.ids)
        return part

    def _echo_offsets(self, prompt: _Prompt) -> list[int]:
        offsets = _Offsets(Detokenizer(self._tokenizer, skip_special_tokens=False)).of(prompt.ids)
        # A BOS that the tokenizer added is among the tokens, but not in the text as it was sent.
        whole = self._tokenizer.decode(prompt.ids) + prompt.healed
        added = max(0, whole.rfind(prompt.echo))
        return [min(max(0, offset - added), len(prompt.echo)) for offset in offsets]


ROUTES = [Endpoint("POST", "/v1/completions", create_completion, body=CompletionBody, streams=True)]
