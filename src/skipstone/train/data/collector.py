"""Runs the target model in large batches, and keeps the hidden states and logprobs to train on.

The collector drives the back end itself, because the forward passes that generate a reply also give
both. Asking the engine for the reply and then for its states would run each token twice.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from skipstone.backends.protocol import Backend, Floats, SampleRequest, SamplingRule
from skipstone.cache.store import Span, StateId
from skipstone.errors import OutOfMemoryError
from skipstone.text.tokenizer import common_prefix_length
from skipstone.train.data.inputs import ExampleInput
from skipstone.train.examples import TOP_K, Example

_MAX_SEQS, _MAX_BATCHED_TOKENS = 64, 256  # In one forward pass.

TopLogprobs = Sequence[tuple[int, float]]


@dataclass
class _RunningExample:
    item: ExampleInput
    tokens: list[int]
    limit: int  # The maximum length of prompt and reply together.
    state: StateId
    computed: int
    states: list[Floats]
    tops: list[TopLogprobs] = field(default_factory=list)


class ExampleCollector:
    def __init__(
        self,
        backend: Backend,
        taps: Sequence[int],
        eos_token_ids: frozenset[int],
        *,
        max_tokens: int,
        temperature: float,
    ) -> None:
        self._backend, self._taps, self._eos_token_ids = backend, taps, eos_token_ids
        self._max_tokens, self._temperature = max_tokens, temperature
        self._running: list[_RunningExample] = []
        # The latest prompt and its hidden states, which the prefix cache does not keep. With them,
        # a shared prefix such as a system prompt is computed once.
        self._prefix: list[int] = []
        self._prefix_states: Floats | None = None

    def limit(self, item: ExampleInput) -> int:
        wanted = len(item.token_ids) + (0 if item.has_reply else self._max_tokens)
        return min(wanted, self._backend.info.max_model_len)

    def run(
        self, inputs: Sequence[ExampleInput], may_start: Callable[[list[int]], bool]
    ) -> Iterator[tuple[ExampleInput, Example]]:
        """Before each admission, `may_start` gets the `limit` of every sequence that would run."""
        waiting = list(reversed(inputs))
        while True:
            while waiting and self._has_room():
                if not may_start([self.limit(waiting[-1]), *(s.limit for s in self._running)]):
                    break
                if not self._admit(waiting[-1]):
                    break
                waiting.pop()
            if not self._running:
                return
            self._step()
            for sequence in [s for s in self._running if s.computed == len(s.tokens) - 1]:
                if self._is_finished(sequence):
                    self._running.remove(sequence)
                    self._backend.state.free(sequence.state)
                    states = np.concatenate(sequence.states)
                    yield sequence.item, make_example(sequence.tokens, states, sequence.tops)

    def _has_room(self) -> bool:
        rows = sum(len(s.tokens) - s.computed for s in self._running)
        return len(self._running) < _MAX_SEQS and rows < _MAX_BATCHED_TOKENS

    def _admit(self, item: ExampleInput) -> bool:
        store, limit = self._backend.state, self.limit(item)
        shared = min(common_prefix_length(item.token_ids, self._prefix), item.reply_start - 1)
        state, cached = store.create(item.token_ids[:shared])
        if limit <= item.reply_start or not store.reserve(state, limit):
            store.free(state)
            if self._running:
                return False
            raise OutOfMemoryError(
                f"The KV cache has no room for a prompt of {item.reply_start:,} tokens and its "
                "reply. Free some memory, or leave the longest prompts out."
            )
        states = [] if self._prefix_states is None else [self._prefix_states[:cached].copy()]
        self._running.append(
            _RunningExample(item, item.token_ids[:limit], limit, state, cached, states)
        )
        return True

    def _step(self) -> None:
        backend, room, plan = self._backend, _MAX_BATCHED_TOKENS, []
        for sequence in self._running:
            item, start = sequence.item, sequence.computed
            stop = min(len(sequence.tokens) - item.has_reply, start + room)
            if stop > start:
                # The prompt's last row is needed only to sample the reply's first token.
                outputs = max(0, stop - max(start, item.reply_start - (not item.has_reply)))
                span = Span(sequence.state, start, sequence.tokens[start:stop], outputs)
                plan.append((sequence, span))
                room -= stop - start
        result = backend.forward([span for _, span in plan], self._taps)
        states = np.stack([result.taps[tap] for tap in self._taps], axis=1)
        logits = backend.head(result.hidden) if len(result.hidden) else result.hidden
        tops = top_logprobs(backend, logits)

        row = output = 0
        draws, sampling = [], []
        for sequence, span in plan:
            item = sequence.item
            sequence.states.append(states[row : row + len(span.tokens)].copy())
            sequence.computed += len(span.tokens)
            backend.state.commit(sequence.state, sequence.tokens, sequence.computed)
            if sequence.computed > item.reply_start:
                sequence.tops += tops[output : output + span.outputs]
            if span.start < item.reply_start <= sequence.computed:
                self._prefix = item.token_ids[: item.reply_start]
                self._prefix_states = np.concatenate(sequence.states)
            if span.outputs and not item.has_reply:
                rule = SamplingRule(temperature=self._temperature, seed=int(item.key[:15], 16))
                draws.append(SampleRequest(output, rule, sequence.tokens, item.reply_start))
                sampling.append(sequence)
            row, output = row + len(span.tokens), output + span.outputs
        if draws:
            tokens = backend.sampler.sample(logits, draws)
            for sequence, token in zip(sampling, tokens, strict=True):
                sequence.tokens.append(token)

    def _is_finished(self, sequence: _RunningExample) -> bool:
        replied = len(sequence.tokens) > len(sequence.item.token_ids)
        if replied and sequence.tokens[-1] in self._eos_token_ids:
            return True
        return len(sequence.tokens) == sequence.limit


def top_logprobs(backend: Backend, logits: Floats) -> list[TopLogprobs]:
    if not (rows := len(logits)):
        return []
    return [s.top for s in backend.sampler.score(logits, range(rows), [0] * rows, [TOP_K] * rows)]


def make_example(tokens: Sequence[int], states: Floats, tops: Sequence[TopLogprobs]) -> Example:
    pairs = np.array(tops, np.float64).reshape(len(tops), TOP_K, 2)
    ids, logprobs = pairs[..., 0].astype(np.int32), pairs[..., 1].astype(np.float32)
    return Example(np.array(tokens, np.int32), states, ids, logprobs)
