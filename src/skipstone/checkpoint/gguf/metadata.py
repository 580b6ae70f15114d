"""Typed access to a GGUF file's settings, where a bad value is an error that names its key."""

import math
from collections.abc import Mapping
from typing import Any

from skipstone.checkpoint.config import Config
from skipstone.errors import ModelError


class Metadata(Config):
    """The settings whose keys start with `prefix`, under the rest of their keys."""

    def __init__(self, values: Mapping[str, Any], name: str, prefix: str = "") -> None:
        own = (key for key in values if key.startswith(prefix))
        super().__init__({key.removeprefix(prefix): values[key] for key in own}, prefix)
        self.name = name

    def get(self, key: str, default: object = None) -> Any:
        return self._get(key, default)

    def number(self, key: str, default: float | None = None) -> float:
        return _as_written(super().number(key, default))

    def finite(self, key: str) -> float:
        """A number of any sign."""
        if type(value := self.get(key)) not in (int, float) or not math.isfinite(value):
            raise self.error(key, "must be a number")
        return _as_written(value)

    def per_layer(self, key: str, layers: int) -> list[int]:
        """From one value for all the layers, or a list. A flag counts as 0 or 1."""
        values = self.get(key)
        values = values[:layers] if isinstance(values, list) else [values] * layers
        if len(values) < layers or not all(isinstance(v, int) and v >= 0 for v in values):
            raise self.error(key, f"must be a count, or one for each of the {layers} layers")
        return [int(value) for value in values]

    def error(self, key: str, rule: str) -> ModelError:
        value = self.get(key)
        shown = value[:40] if isinstance(value, list | str) else value
        found = f"is {shown!r:.80}" if key in self else "is missing"
        return ModelError(
            f"In {self.name}, the setting {self._path}{key} {rule}, but {found}. Download the "
            "model again, or choose another file."
        )

    def unsupported(self, what: str) -> ModelError:
        return ModelError(f"{self.name} {what}, which is not supported. Choose another model.")


def _as_written(value: float) -> float:
    """The shortest decimal with the same float32: 1e-05, as in the original config.json."""
    import numpy as np

    return float(str(np.float32(value))) if 1e-37 < abs(value) < 1e38 else float(value)
