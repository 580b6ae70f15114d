"""Reads a pickle as plain data. Nothing that it names is imported, and nothing is called.

`pickle.Unpickler` can be kept from importing, but it allocates whatever sizes a damaged file gives,
and hashes tuples that are nested to any depth.
"""

import pickletools
from dataclasses import dataclass
from typing import Any, BinaryIO

# Opcodes that push their own argument.
_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE"}
_LITERALS |= {"BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLE_SIZES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


@dataclass(frozen=True)
class Global:
    """A class or a function, by its module and name."""

    name: str


@dataclass(frozen=True, eq=False, repr=False)
class Call:
    function: str
    arguments: tuple[Any, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Persistent:
    """A reference to data outside the pickle."""

    id: Any


class ForbiddenGlobalError(Exception):
    """Its argument is the name."""


def unpickle(stream: BinaryIO, allowed: frozenset[str]) -> Any:
    """The next pickle in a stream, which may name only the `allowed` globals and `OrderedDict`.

    The stream must be in memory, where a read allocates no more than is there. Raises
    `ValueError` for a pickle that is damaged.
    """
    machine = _Machine(allowed | {"collections.OrderedDict"})
    try:
        for opcode, argument, _ in pickletools.genops(stream):
            machine.run(opcode.name, argument)
        return machine.stack.pop()
    except (LookupError, OverflowError) as error:
        raise ValueError("its pickle is malformed") from error


class _Machine:
    def __init__(self, allowed: frozenset[str]) -> None:
        self.stack: list[Any] = []
        self._allowed = allowed
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def run(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        if opcode in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            self._memo[len(self._memo) if argument is None else argument] = stack[-1]
        elif opcode in ("BINGET", "LONG_BINGET"):
            stack.append(self._memo[argument])
        elif opcode in _LITERALS:
            stack.append(argument)
        elif opcode in _CONSTANTS:
            stack.append(_CONSTANTS[opcode])
        elif opcode == "MARK":
            self._marks.append(len(stack))
        elif opcode == "TUPLE" or opcode in _TUPLE_SIZES:
            stack.append(tuple(self._pop(_TUPLE_SIZES.get(opcode))))
        elif opcode in ("EMPTY_DICT", "EMPTY_LIST"):
            stack.append({} if opcode == "EMPTY_DICT" else [])
        elif opcode in ("APPEND", "APPENDS"):
            items = self._pop(1 if opcode == "APPEND" else None)
            _require(stack[-1], list).extend(items)
        elif opcode in ("SETITEM", "SETITEMS"):
            items = self._pop(2 if opcode == "SETITEM" else None)
            keys = (_require(key, str) for key in items[::2])
            _require(stack[-1], dict).update(zip(keys, items[1::2], strict=True))
        elif opcode == "GLOBAL":
            stack.append(self._global(argument.replace(" ", ".")))
        elif opcode == "STACK_GLOBAL":
            stack.append(self._global(".".join(_require(part, str) for part in self._pop(2))))
        elif opcode == "REDUCE":
            function, arguments = self._pop(2)
            call = Call(_require(function, Global).name, _require(arguments, tuple))
            stack.append({} if call.function == "collections.OrderedDict" else call)
        elif opcode == "BINPERSID":
            stack.append(Persistent(stack.pop()))
        elif opcode == "BUILD":  # Sets attributes, such as a state dict's _metadata.
            stack.pop()
        elif opcode not in ("PROTO", "FRAME", "STOP"):
            raise ValueError(f"its pickle has the opcode {opcode}")

    def _global(self, name: str) -> Global:
        if name not in self._allowed:
            raise ForbiddenGlobalError(name)
        return Global(name)

    def _pop(self, count: int | None) -> list[Any]:
        """The top `count` items, or else all since the last mark."""
        start = self._marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise IndexError
        items = self.stack[start:]
        del self.stack[start:]
        return items


def _require(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise ValueError(f"its pickle has a {type(value).__name__} in place of a {kind.__name__}")
    return value
