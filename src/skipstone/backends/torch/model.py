"""A causal model of transformers, split into its layers and its LM head."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from skipstone.errors import ModelError


class TransformersModel:
    """No architecture is named here: one traced call shows which module is which."""

    def __init__(self, network: Any, device: torch.device) -> None:
        self.network, self.device = network, device
        self.config = network.config.get_text_config(decoder=True)
        returned: list[tuple[nn.Module, Any]] = []

        def note(module: nn.Module, _: object, output: object) -> None:
            if hasattr(output, "last_hidden_state"):
                returned.append((module, output))

        with ExitStack() as hooks:
            for module in network.modules():
                if module is not network:
                    hooks.enter_context(module.register_forward_hook(note))
            logits = self.reference_logits([0, 0])
        if not returned:
            raise ModelError(
                "This model's code does not keep its layers apart from its head, as the models of "
                "transformers do. Choose another model."
            )
        self.body, output = returned[-1]  # The outermost returns last.
        self._output_type = type(output)
        self.dtype: torch.dtype = output.last_hidden_state.dtype
        self.vocab_size: int = logits.shape[-1]
        self._layers = _find_layers(returned[0][0])
        self.num_layers = len(self._layers)
        self.hidden_size: int = getattr(self.config, "hidden_size", output[0].shape[-1])

    def row(self, numbers: Sequence[int]) -> Tensor:
        return torch.tensor([numbers], dtype=torch.long, device=self.device)

    def reference_logits(self, tokens: Sequence[int]) -> Tensor:
        """The logits of the unmodified model for a whole text, [tokens, vocabulary]."""
        logits: Tensor = self.network(input_ids=self.row(tokens), use_cache=False).logits
        return logits[0].float()

    def run(self, taps: Sequence[int], **inputs: Any) -> tuple[Any, dict[int, Tensor]]:
        """The layers' output, and the residual stream at each tap as [rows, hidden]."""
        if not taps:
            return self.body(**inputs), {}
        tapped: dict[int, Tensor] = {}

        def entering(tap: int, _: nn.Module, args: Any, named: Any) -> None:
            tapped[tap] = (args[0] if args else named["hidden_states"]).clone()

        def leaving(tap: int, _: nn.Module, _args: Any, output: Any) -> None:
            tapped[tap] = (output if isinstance(output, Tensor) else output[0]).clone()

        with ExitStack() as hooks:
            for tap in taps if self._layers else ():
                if tap < self.num_layers:
                    register: Callable[..., Any] = self._layers[tap].register_forward_pre_hook
                    hooks.enter_context(register(partial(entering, tap), with_kwargs=True))
                else:
                    hook = partial(leaving, tap)
                    hooks.enter_context(self._layers[-1].register_forward_hook(hook))
            output = self.body(**inputs)
        shape = (*inputs["input_ids"].shape, self.hidden_size)
        if any(tap not in tapped or tapped[tap].shape != shape for tap in taps):
            raise ModelError(
                "This model's layers do not pass on one vector for each token, so it has no "
                "hidden states to give. Choose another model."
            )
        return output, {tap: states[0] for tap, states in tapped.items()}

    def head(self, hidden: Tensor) -> Tensor:
        """Runs the whole model with its layers skipped, so that its logit caps and scales apply."""
        output = self._output_type(last_hidden_state=hidden[None])
        vars(self.body)["forward"] = lambda *_, **__: output
        try:
            return self.reference_logits([0] * len(hidden))
        finally:
            del vars(self.body)["forward"]


def _find_layers(body: nn.Module) -> Sequence[nn.Module]:
    """The list of modules that lies least deep, and of those the longest."""
    lists = [
        (-name.count("."), len(module), list(module))
        for name, module in body.named_modules()
        if isinstance(module, nn.ModuleList)
    ]
    return max(lists, key=lambda entry: entry[:2])[2] if lists else []
