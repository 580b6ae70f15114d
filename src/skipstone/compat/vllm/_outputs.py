"""vLLM's results, and how a request's deltas become them."""

from dataclasses import dataclass, replace
from typing import TypeAlias

from skipstone.compat.vllm._lora import LoRARequest
from skipstone.compat.vllm._params import RequestOutputKind, SamplingParams
from skipstone.text.tokenizer import Tokenizer
from skipstone.types import Delta, Request, TokenLogprob


@dataclass
class Logprob:
    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


Logprobs: TypeAlias = dict[int, Logprob]  # At one position, by token id; the chosen token first.


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[Logprobs] | None
    finish_reason: str | None = None
    stop_reason: str | int | None = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int | None = None  # Known once the request has finished.
    metrics: None = None
    lora_request: LoRARequest | None = None


@dataclass
class BeamSearchSequence:
    tokens: list[int]  # With the prompt, as `text` is.
    logprobs: list[Logprobs]
    cum_logprob: float
    text: str
    finish_reason: str | None
    stop_reason: str | int | None


@dataclass
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]  # Best first.


class OutputCollector:
    """Turns one request's deltas into outputs. An output never changes once it is returned."""

    def __init__(
        self,
        request_id: str,
        prompt: str | None,
        request: Request,
        params: SamplingParams,
        tokenizer: Tokenizer,
    ) -> None:
        self.request, self._tokenizer = request, tokenizer
        self._detokenize = params.detokenize
        # Beams and `best_of` samples arrive only when all have ended, so nothing can be streamed.
        ranked = params.use_beam_search or (params.best_of or 0) > params.n
        self.kind = RequestOutputKind.FINAL_ONLY if ranked else params.output_kind
        choices = [
            CompletionOutput(index, "", [], 0.0, None if params.logprobs is None else [])
            for index in range(params.n)
        ]
        # All so far, except that DELTA mode drops what it has returned.
        self.total = RequestOutput(request_id, prompt, [*request.prompt], None, choices, False)
        self._advanced: set[int] = set()  # The choices that have advanced since the last output.

    @property
    def open_choices(self) -> int:
        return sum(not choice.finished() for choice in self.total.outputs)

    def add(self, delta: Delta) -> None:
        total, choice = self.total, self.total.outputs[delta.index]
        self._advanced.add(delta.index)
        if self._detokenize:
            choice.text += delta.text
        choice.token_ids += delta.token_ids
        if delta.logprobs is None or choice.cumulative_logprob is None:
            choice.cumulative_logprob = None
        else:
            choice.cumulative_logprob += sum(entry.logprob for entry in delta.logprobs)
        if choice.logprobs is not None:
            choice.logprobs += map(self._to_logprobs, delta.logprobs or ())
        choice.finish_reason, choice.stop_reason = delta.finish_reason, delta.stop_reason
        if delta.prompt_logprobs and total.prompt_logprobs is None:
            total.prompt_logprobs = [
                None if entry is None else self._to_logprobs(entry)
                for entry in delta.prompt_logprobs
            ]
        if delta.usage:
            total.finished, total.num_cached_tokens = True, delta.usage.cached_tokens

    def abort(self) -> None:
        self.total.finished = True
        for choice in self.total.outputs:
            if not choice.finished():
                choice.finish_reason = "abort"
                self._advanced.add(choice.index)

    def output(self) -> RequestOutput | None:
        """The output that `output_kind` calls for now, if any."""
        total = self.total
        if self.kind is RequestOutputKind.FINAL_ONLY:
            return total if total.finished else None
        deltas = self.kind is RequestOutputKind.DELTA
        shown = []
        for index in sorted(self._advanced) if deltas else range(len(total.outputs)):
            choice = total.outputs[index]
            logprobs = None if choice.logprobs is None else choice.logprobs.copy()
            shown.append(replace(choice, token_ids=choice.token_ids.copy(), logprobs=logprobs))
            if deltas:
                choice.text, choice.token_ids = "", []
                choice.logprobs = None if logprobs is None else []
        self._advanced.clear()
        return replace(total, outputs=shown)

    def _to_logprobs(self, entry: TokenLogprob) -> Logprobs:
        def convert(token: int, logprob: float, rank: int) -> Logprob:
            if not self._detokenize:
                return Logprob(logprob, rank)
            return Logprob(
                logprob, rank, self._tokenizer.token_bytes(token).decode(errors="ignore")
            )

        by_token = {entry.token_id: convert(entry.token_id, entry.logprob, entry.rank)}
        for rank, (token, logprob) in enumerate(entry.top, 1):
            by_token.setdefault(token, convert(token, logprob, rank))
        return by_token
