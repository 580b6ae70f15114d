"""Typed access to config.json, where a bad value is an error that names its key."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from skipstone.errors import ModelError

_Item = TypeVar("_Item", int, str, dict[str, Any])


class Config:
    """A null value counts as absent. A key with no default is required."""

    def __init__(
        self, values: Mapping[str, Any], path: str = "", file: str = "config.json"
    ) -> None:
        self._values = values
        self._path = path
        self._file = file

    def __contains__(self, key: str) -> bool:
        return self._values.get(key) is not None

    def __iter__(self) -> Iterator[str]:
        return (key for key in self._values if key in self)

    def __bool__(self) -> bool:
        return bool(self._values)

    def with_defaults(self, **defaults: object) -> "Config":
        """Fills in keys that are left out. A null value stays null, as it does in transformers."""
        return Config({**defaults, **self._values}, self._path, self._file)

    def replaced(self, **values: object) -> "Config":
        """A copy with these values. One that is a `Config` keeps its own path for errors."""
        return Config({**self._values, **values}, self._path, self._file)

    def size(self, key: str, default: int | None = None, maximum: int = 2**31) -> int:
        value = self._get(key, default)
        if type(value) is not int or not 0 < value < 2**31:
            raise self.error(key, "must be a positive integer")
        if value > maximum:
            raise self.error(key, f"must be at most {maximum}")
        return value

    def count(self, key: str, default: int | None = None) -> int:
        value = self._get(key, default)
        if type(value) is not int or not 0 <= value < 2**31:
            raise self.error(key, "must be an integer that is not negative")
        return value

    def integer(self, key: str, default: int | None = None) -> int:
        value = self._get(key, default)
        if type(value) is not int:
            raise self.error(key, "must be an integer")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if not _is_positive(value):
            raise self.error(key, "must be a positive number")
        return float(value)

    def numbers(self, key: str, count: int) -> list[float]:
        values = self._get(key, None)
        sized = isinstance(values, list) and len(values) == count
        if not (sized and all(map(_is_positive, values))):
            raise self.error(key, f"must be a list of {count} positive numbers")
        return [float(value) for value in values]

    def reals(self, key: str, count: int, default: list[float]) -> list[float]:
        """Numbers of any sign. One number stands for `count` of it."""
        values = self._get(key, default)
        values = values if isinstance(values, list) else [values] * count
        if len(values) != count or not all(map(_is_real, values)):
            raise self.error(key, f"must be a number, or a list of {count}")
        return [float(value) for value in values]

    def flag(self, key: str, default: bool) -> bool:
        value = self._get(key, default)
        if value not in (True, False):
            raise self.error(key, "must be true or false")
        return bool(value)

    def text(self, key: str, default: str | None = None) -> str:
        value = self._get(key, default)
        if not isinstance(value, str):
            raise self.error(key, "must be a string")
        return value

    def items(self, key: str, kind: type[_Item]) -> list[_Item]:
        """A list, which is empty if it is absent."""
        values = self._get(key, [])
        if not isinstance(values, list) or not all(type(value) is kind for value in values):
            raise self.error(key, f"must be a list of values of the type {kind.__name__}")
        return values

    def section(self, key: str) -> "Config":
        value = self._get(key, {})
        if isinstance(value, Config):
            return value
        if not isinstance(value, dict):
            raise self.error(key, "must be an object")
        return Config(value, f"{self._path}{key}.", self._file)

    def sections(self) -> list["Config"]:
        """Every value, each of which must be an object."""
        return [self.section(key) for key in self._values]

    def listed_sections(self, key: str) -> list["Config"]:
        """A list of objects, which is empty if it is absent."""
        path = f"{self._path}{key}[]."
        return [Config(value, path, self._file) for value in self.items(key, dict)]

    def error(self, key: str, rule: str) -> ModelError:
        found = f"is {self._values[key]!r:.80}" if key in self else "is missing"
        return ModelError(
            f"In the model's {self._file}, {self._path}{key} {rule}, but {found}. Correct it, or "
            "choose another model."
        )

    def _get(self, key: str, default: object) -> Any:
        return self._values[key] if key in self else default


def _is_real(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e38


def _is_positive(value: Any) -> bool:
    return _is_real(value) and value > 0
