"""Finds the fastest way to run a model that gives the model's own logits, by trying each."""

from collections.abc import Callable
from functools import partial
from random import Random
from typing import TypeAlias, get_args

import torch

from skipstone.backends.torch.attention import UnbatchableError
from skipstone.backends.torch.batched import Batched
from skipstone.backends.torch.loading import one_line
from skipstone.backends.torch.model import Decoder
from skipstone.backends.torch.serial import Serial, Stride
from skipstone.cache.store import Span
from skipstone.errors import ModelError

Path: TypeAlias = Batched | Serial

# Each pass's spans, as (text, start, stop): ragged prompts, a chunk beside a token in the other
# order, and two tokens at different positions.
_PASSES = (((0, 0, 3), (1, 0, 6)), ((1, 6, 7), (0, 3, 8)), ((0, 8, 9), (1, 7, 8)))
_LENGTHS = (9, 8)
# The greatest error in a row of logits, as a share of their spread: in float32, and in 16 bits.
_WIDE_ERROR, _NARROW_ERROR = 1e-3, 0.1


def find_path(decoder: Decoder) -> tuple[Path, str]:
    """The path and, if it is a slow one, why."""
    random = Random(0)
    texts = [random.choices(range(decoder.vocab_size), k=length) for length in _LENGTHS]
    expected = [decoder.own_logits(text) for text in texts]
    if not all(logits.softmax(-1).isfinite().all() for logits in expected):
        raise ModelError(
            "This model's logits are NaN or infinite. Download the model again, or export it "
            "again in bf16 or f32."
        )
    makers: list[Callable[[], Path]] = [partial(Batched, decoder, len(texts))]
    makers += [partial(Serial, decoder, len(texts), stride) for stride in get_args(Stride)]
    failures: list[str] = []
    for make in makers:
        path = None
        try:
            path = make()
            if _agrees(decoder, path, texts, expected):
                if make is makers[-1]:
                    failures[0] += ", and it reads the whole text again for every token"
                return path, failures[0] if failures else ""
            failures.append("its logits change with how a text is split into passes")
        except UnbatchableError as error:
            failures.append(str(error))
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            failures.append(f"its code fails on a part of a text ({one_line(error)})")
        if path:
            path.close()
    raise ModelError(
        f"This model cannot be run a token at a time: {failures[-1]}. Choose a causal language "
        "model."
    )


def _agrees(
    decoder: Decoder, path: Path, texts: list[list[int]], expected: list[torch.Tensor]
) -> bool:
    store = path.state
    states = [store.create()[0] for _ in texts]
    allowed = _WIDE_ERROR if decoder.dtype == torch.float32 else _NARROW_ERROR
    for parts in _PASSES:
        for text, _, stop in parts:
            store.reserve(states[text], stop)
        spans = [Span(states[t], start, texts[t][start:stop], 0) for t, start, stop in parts]
        got = decoder.head(path.run(spans, ())[0])
        wanted = torch.cat([expected[text][start:stop] for text, start, stop in parts])
        # Some models rule tokens out with a huge negative number, which would swamp the spread.
        live = (wanted > -1e4).all(0)
        error = (got - wanted)[:, live].std(-1)
        if not (error <= allowed * wanted[:, live].std(-1)).all():
            return False
        for text, _, stop in parts:
            store.commit(states[text], texts[text], stop)
    return True
