"""sentence-transformers' stages after the last hidden state, as the end of an encoder's graph."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skipstone.checkpoint.kinds import has_head
from skipstone.checkpoint.reader import Checkpoint, source_for
from skipstone.checkpoint.sentence import stages
from skipstone.checkpoint.sentence.pipeline import Pipeline
from skipstone.errors import ModelError
from skipstone.graph import values as g
from skipstone.graph.encoder import values as e
from skipstone.graph.values import Graph, Tensor, Value

DECODER_INPUT = "hidden"

_ACTIVATIONS = {"Tanh": e.Tanh, "ReLU": e.Relu, "GELU": e.ExactGelu}
_LAYER_NORM_EPS = 1e-5  # PyTorch's default, which the module does not change.


class PoolingHead:
    """A Normalize at the end is left to the request, which may cut the vector first."""

    def __init__(self, hidden: Value, width: int, listed: Sequence[stages.Stage]) -> None:
        self.value, self.width = hidden, width
        self.arrays: dict[str, NDArray[Any]] = {}  # The stages' weights, by their `Tensor.name`.
        self.normalizes = bool(listed) and isinstance(listed[-1], stages.Normalize)
        for stage in listed[:-1] if self.normalizes else listed:
            self._add(stage)

    def multiply(self, matrix: NDArray[Any]) -> None:
        """By a constant matrix, [outputs, inputs]."""
        weight = self._keep(matrix.astype(np.float32))
        self.value, self.width = g.Linear(self.value, g.Projection(weight)), len(matrix)

    def _add(self, stage: stages.Stage) -> None:
        x, width = self.value, self.width
        match stage:
            case stages.Pooling(modes):
                self.value, self.width = e.Pool(x, modes), width * len(modes)
            case stages.Dense():
                self.value, self.width = self._dense(stage), stage.outputs
            case stages.LayerNorm(folder):
                weight, bias = (self._read(folder, f"norm.{p}", width) for p in ("weight", "bias"))
                self.value = e.LayerNorm(x, weight, bias, _LAYER_NORM_EPS)
            case stages.Normalize():  # x / |x| = RmsNorm(x) / sqrt(width)
                weight = self._keep(np.full(width, 1 / math.sqrt(width), np.float32))
                self.value = g.RmsNorm(x, weight, 1e-24)

    def _dense(self, dense: stages.Dense) -> Value:
        x, folder, shape = self.value, dense.folder, (dense.outputs, self.width)
        if dense.inputs != self.width:
            raise ModelError(
                f"The Dense module in {folder} takes {dense.inputs} values, but the module before "
                f"it gives {self.width}. Download the model again."
            )
        bias = self._read(folder, "linear.bias", dense.outputs) if dense.bias else None
        y: Value = g.Linear(x, g.Projection(self._read(folder, "linear.weight", *shape), bias))
        if dense.activation != "Identity":
            y = _ACTIVATIONS[dense.activation](y)
        if not dense.residual:
            return y
        if dense.inputs != dense.outputs:
            x = g.Linear(x, g.Projection(self._read(folder, "residual.weight", *shape)))
        return y + x

    def _read(self, folder: Path, name: str, *shape: int) -> Tensor:
        source = source_for(folder)(folder, {})
        # A source takes any file with a `norm.weight` for a bare decoder's, and adds its prefix.
        stored = Tensor(f"model.{name}" if source.has(f"model.{name}") else name, shape)
        return self._keep(source.read(stored).astype(np.float32), name)

    def _keep(self, array: NDArray[Any], name: str = "constant") -> Tensor:
        tensor = Tensor(f"modules.{len(self.arrays)}.{name}", array.shape)
        self.arrays[tensor.name] = array
        return tensor


def decoder_head(
    checkpoint: Checkpoint, graph: Graph, pipeline: Pipeline, token_id: Callable[[str], int | None]
) -> PoolingHead:
    """From the last layer's output, before the final norm. A reranker's takes one row a text."""
    cap = graph.logits.limit if isinstance(graph.logits, g.Softcap) else None
    lm_head = graph.logits.x if isinstance(graph.logits, g.Softcap) else graph.logits
    assert isinstance(lm_head, g.Linear)
    assert isinstance(lm_head.x, g.RmsNorm)
    vocab_size, width = lm_head.projection.weight.shape
    hidden = replace(lm_head.x, x=e.Input(DECODER_INPUT, width))
    if pipeline.pooling:
        return PoolingHead(hidden, width, pipeline.stages)
    if has_head(checkpoint.config, "ForSequenceClassification") and not pipeline.stages:
        bias = Tensor("score.bias", (1,)) if checkpoint.tensors.has("score.bias") else None
        score = g.Projection(Tensor("score.weight", (1, width)), bias)
        return PoolingHead(g.Linear(hidden, score), 1, ())

    match pipeline.stages:
        case [stages.LogitScore(true, false)]:
            answers = [true] if false is None else [true, false]
        case _:
            found = token_id("yes"), token_id("no")
            answers = [vocab_size if id_ is None else id_ for id_ in found]
    if max(answers) >= vocab_size or checkpoint.purpose:
        raise ModelError(
            f"{checkpoint.name} cannot score a pair: a decoder needs a classifier, or an LM head "
            'and the tokens of its answers, which by default are "yes" and "no". Choose a reranker.'
        )
    head = PoolingHead(g.Linear(hidden, lm_head.projection.take(answers)), len(answers), ())
    if cap:  # cap tanh(logit / cap)
        head.multiply(np.eye(len(answers)) / cap)
        head.value = e.Tanh(head.value)
    head.multiply(np.array([[1, -1][: len(answers)]]) * (cap or 1))
    return head
