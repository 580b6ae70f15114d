"""On a CPU, a model's linear layers run on the core's float kernels.

PyTorch offers float32, which reads twice the bytes of a 16-bit checkpoint for every token, or
bfloat16, which rounds every activation and is slow without instructions for it. The core reads
16-bit weights and sums in float32, so it has the accuracy of the one and the traffic of the other.
"""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

import skipstone._core as _core
from skipstone.quantize.layout import pad_to_tile

_MAX_INPUTS = 1 << 17
_HALF_TYPES = {"bf16": torch.bfloat16, "f16": torch.float16}


class CoreLinear(nn.Module):
    def __init__(self, runtime: _core.Runtime, weight: Tensor, bias: Tensor | None) -> None:
        """`weight` is [outputs, inputs]."""
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.bias = None if bias is None else bias.detach().float()
        self._runtime = runtime
        self._type, stored = _to_smallest_type(weight)
        channels, depth = pad_to_tile(self.out_features), pad_to_tile(self.in_features)
        shape = (channels // _core.LANES, depth * _core.LANES * stored.element_size())
        self.packed = torch.zeros(shape, dtype=torch.uint8).numpy()  # torch aligns to cache lines.
        rows = stored.contiguous().view(torch.uint8).numpy()
        _core.pack_floats(runtime, rows, self._type, 0, 1, self.packed)
        self._apply_to = self._layer(self.bias).apply

    def forward(self, x: Tensor) -> Tensor:
        # In NumPy, whose small calls cost a fraction of torch's.
        array = x.numpy()
        rows = np.ascontiguousarray(array.reshape(-1, self.in_features), np.float32)
        y = self._apply_to(self._runtime, rows, self.out_features)
        return torch.from_numpy(np.ascontiguousarray(y).reshape(*array.shape[:-1], y.shape[1]))

    __call__ = forward  # Nothing hooks these layers, and there are hundreds in a pass.

    @cached_property
    def weight(self) -> Tensor:
        """For the few models that read a layer's matrix themselves."""
        identity = np.eye(self.in_features, dtype=np.float32)
        columns = self._layer(None).apply(self._runtime, identity, self.out_features)
        return torch.from_numpy(columns).T

    def _layer(self, bias: Tensor | None) -> _core.Linear:
        spare = pad_to_tile(self.out_features) - self.out_features
        return _core.Linear(
            self.packed,
            scales=None,
            bias=None if bias is None else np.pad(bias.numpy(), (0, spare)),
            gain=None,
            type=self._type,
            inputs=self.in_features,
            norm_eps=None,
            epilogue=_core.Epilogue.store,
        )


def replace_linears(network: Any, runtime: _core.Runtime) -> None:
    """Replace the plain linear layers one at a time, each freeing its matrix. Widen the rest."""
    for parent in [module for module in network.modules() if any(module.children())]:
        for name in list(parent._modules):
            layer = parent._modules[name]
            if type(layer) in (nn.Linear, Conv1D):  # A subclass may do more than multiply.
                weight = layer.weight.detach()
                weight = weight.T if type(layer) is Conv1D else weight
                if weight.numel() and weight.shape[1] <= _MAX_INPUTS:
                    setattr(parent, name, CoreLinear(runtime, weight, layer.bias))
    network.float()


def packed_bytes(network: Any) -> int:
    return sum(each.packed.nbytes for each in network.modules() if isinstance(each, CoreLinear))


def _to_smallest_type(weight: Tensor) -> tuple[_core.DType, Tensor]:
    """The smallest type that holds every weight exactly."""
    parts = weight.split(256)  # type: ignore[no-untyped-call]
    for name, dtype in _HALF_TYPES.items():
        if all(torch.equal(part.to(dtype).to(part.dtype), part) for part in parts):
            return _core.DType[name], weight.to(dtype)
    return _core.DType["f32"], weight.float()
