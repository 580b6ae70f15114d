"""vLLM's way to name a LoRA adapter, and an engine's adapters by their ids."""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import cast

from skipstone.adapted import KEPT_ADAPTERS, AdapterCache, load_adapter, require_adapters
from skipstone.compat.vllm._args import EngineArgs
from skipstone.compat.vllm._refusals import StrictFields
from skipstone.errors import ConfigError, RequestError
from skipstone.loaded import LoadedModel
from skipstone.types import Adapter


@dataclass(eq=False)
class LoRARequest(StrictFields):
    """As in vLLM, two are equal if their names are, and an engine knows an adapter by its id."""

    lora_name: str
    lora_int_id: int
    lora_path: str | Path = ""
    base_model_name: str | None = None
    load_inplace: bool = False  # Read the files again, even if this id has been loaded.
    lora_local_path: str | Path | None = None  # The older name of `lora_path`.
    is_3d_lora_weight: bool = False  # The weights' shapes say so too.

    def __post_init__(self) -> None:
        self.lora_path = self.lora_path or self.lora_local_path or ""
        if type(self.lora_int_id) is not int or self.lora_int_id < 1:
            raise ConfigError(f"`lora_int_id` must be above 0, not {self.lora_int_id!r}.")
        if not (self.lora_path and isinstance(self.lora_path, str | os.PathLike)):
            raise ConfigError("`lora_path` must be an adapter's folder or Hub name.")

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def path(self) -> str | Path:
        return self.lora_path

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LoRARequest) and self.lora_name == other.lora_name

    def __hash__(self) -> int:
        return hash(self.lora_name)


class LoRAs:
    def __init__(self, model: LoadedModel, args: EngineArgs) -> None:
        self._model, self._enabled, self._max_rank = model, args.enable_lora, args.max_lora_rank
        if self._enabled:
            require_adapters(model)
        self._cache = AdapterCache(max(KEPT_ADAPTERS, args.max_loras, args.max_cpu_loras or 0))

    def get(self, request: object) -> Adapter:
        """An id that comes with another path than before is read again."""
        if not isinstance(request, LoRARequest):
            raise RequestError(
                f"`lora_request` must be a LoRARequest, not {request!r:.80}.", "lora_request"
            )
        if not self._enabled:
            raise RequestError(
                "A `lora_request` needs an engine that has `enable_lora=True`.", "lora_request"
            )
        load = partial(load_adapter, self._model, request.lora_path, self._max_rank)
        path = os.fspath(request.lora_path)
        return self._cache.get(request.lora_int_id, path, load, again=request.load_inplace)

    def remove(self, lora_id: int) -> bool:
        return self._cache.remove(lora_id)

    def ids(self) -> set[int]:
        return cast(set[int], set(self._cache))
