"""Selects the fastest runner that reproduces a model's own logits, by trying each at start-up."""

from collections.abc import Callable
from functools import partial
from random import Random
from typing import TypeAlias, get_args

import torch

from skipstone.backends.torch.attention import UnbatchableError
from skipstone.backends.torch.batched import BatchedRunner
from skipstone.backends.torch.loading import one_line
from skipstone.backends.torch.model import TransformersModel
from skipstone.backends.torch.own_attention import use_own_attention
from skipstone.backends.torch.serial import SerialRunner, Stride
from skipstone.cache.store import Span
from skipstone.errors import ModelError

Runner: TypeAlias = BatchedRunner | SerialRunner

# Each pass's spans, as (text, start, stop): ragged prompts, a chunk beside a token in the other
# order, and two tokens at different positions.
_PASSES = (((0, 0, 3), (1, 0, 6)), ((1, 6, 7), (0, 3, 8)), ((0, 8, 9), (1, 7, 8)))
_LENGTHS = (9, 8)
# The greatest error in a row of logits, as a share of their spread: in float32, and in 16 bits.
_MAX_F32_ERROR, _MAX_F16_ERROR = 1e-3, 0.1


def select_runner(model: TransformersModel) -> tuple[Runner, str]:
    """The runner and, if it is a serial one, why."""
    use_own_attention(model.network, model.dtype)
    random = Random(0)
    texts = [random.choices(range(model.vocab_size), k=length) for length in _LENGTHS]
    expected = [model.reference_logits(text) for text in texts]
    if not all(logits.softmax(-1).isfinite().all() for logits in expected):
        raise ModelError(
            "This model's logits are NaN or infinite. Download the model again, or export it "
            "again in bf16 or f32."
        )
    makers: list[Callable[[], Runner]] = [partial(BatchedRunner, model, len(texts))]
    makers += [partial(SerialRunner, model, len(texts), stride) for stride in get_args(Stride)]
    failures: list[str] = []
    for make in makers:
        runner = None
        try:
            runner = make()
            if _matches_reference(model, runner, texts, expected):
                if make is makers[-1]:
                    failures[0] += ", and it reads the whole text again for every token"
                return runner, failures[0] if failures else ""
            failures.append("its logits change with how a text is split into passes")
        except UnbatchableError as error:
            failures.append(str(error))
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            failures.append(f"its code fails on a part of a text ({one_line(error)})")
        if runner:
            runner.close()
    raise ModelError(
        f"This model cannot be run a token at a time: {failures[-1]}. Choose a causal language "
        "model."
    )


def _matches_reference(
    model: TransformersModel, runner: Runner, texts: list[list[int]], expected: list[torch.Tensor]
) -> bool:
    store = runner.state
    states = [store.create()[0] for _ in texts]
    allowed = _MAX_F32_ERROR if model.dtype == torch.float32 else _MAX_F16_ERROR
    for parts in _PASSES:
        for text, _, stop in parts:
            store.reserve(states[text], stop)
        spans = [Span(states[t], start, texts[t][start:stop], 0) for t, start, stop in parts]
        got = model.head(runner.run(spans, ())[0])
        wanted = torch.cat([expected[text][start:stop] for text, start, stop in parts])
        # Some models rule tokens out with a huge negative number, which would swamp the spread.
        live = (wanted > -1e4).all(0)
        error = (got - wanted)[:, live].std(-1)
        if not (error <= allowed * wanted[:, live].std(-1)).all():
            return False
        for text, _, stop in parts:
            store.commit(states[text], texts[text], stop)
    return True
