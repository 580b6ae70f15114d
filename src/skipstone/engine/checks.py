"""Checks of a request's single values. An error names the field at fault."""

import reprlib
from collections.abc import Collection, Mapping, Set
from numbers import Integral, Real
from typing import Any

from skipstone.errors import RequestError

MAX_STOPS = 64
MAX_STOP_CHARS = 1024

# Within these, no step of sampling can overflow a float32.
RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "logit_bias": (-100, 100),
    "length_penalty": (-10, 10),
}


def invalid(name: str, expected: str, value: object) -> RequestError:
    # Python refuses to print an integer of thousands of digits.
    huge = isinstance(value, int) and value.bit_length() > 128
    shown = "a huge number" if huge else reprlib.repr(value)
    return RequestError(f"`{name}` must be {expected}, not {shown}.", name)


def check_integer(name: str, value: object, low: int | None = None, high: int | None = None) -> int:
    # `isinstance` on an abstract class is slow, so the usual types go first, here and below.
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, Integral)):
        raise invalid(name, "an integer", value)
    number = int(value)
    if (low is not None and number < low) or (high is not None and number > high):
        raise invalid(name, f"at least {low}" if high is None else f"from {low} to {high}", number)
    return number


def check_number(name: str, value: Any) -> float:
    low, high = RANGES[name]
    is_number = type(value) is float or (isinstance(value, Real) and not isinstance(value, bool))
    if not (is_number and low <= value <= high):  # NaN fails the comparison.
        raise invalid(name, f"a number from {low} to {high}", value)
    return float(value)


def check_collection(name: str, value: object) -> Collection[Any]:
    if isinstance(value, (list, tuple)):
        return value
    scalar = isinstance(value, str | bytes | Mapping) or getattr(value, "ndim", None) == 0
    unordered = isinstance(value, Set) and name == "prompt"
    if scalar or unordered or not isinstance(value, Collection):
        raise invalid(name, "a list", value)
    return value


def check_strings(name: str, value: object, max_count: int, max_chars: int) -> tuple[str, ...]:
    strings = check_collection(name, value)
    if len(strings) > max_count:
        raise invalid(name, f"at most {max_count} strings", len(strings))
    for string in strings:
        if not (isinstance(string, str) and 0 < len(string) <= max_chars):
            raise invalid(name, f"strings of 1 to {max_chars} characters", string)
    return tuple(strings)


def check_token_ids(name: str, value: object, vocab_size: int) -> tuple[int, ...]:
    ids = tuple(
        id_ if type(id_) is int else check_integer(name, id_)
        for id_ in check_collection(name, value)
    )
    for id_ in (min(ids), max(ids)) if ids else ():
        if not 0 <= id_ < vocab_size:
            raise invalid(name, f"made of token ids from 0 to {vocab_size - 1}", id_)
    return ids
