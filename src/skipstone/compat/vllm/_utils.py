"""The two helpers that scripts take from `vllm.utils`."""

import argparse
import sys
from collections.abc import Iterable
from typing import Any
from uuid import uuid4


class FlexibleArgumentParser(argparse.ArgumentParser):
    """Reads `--max_model_len` as `--max-model-len`."""

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        words = sys.argv[1:] if args is None else args
        return super().parse_known_args([*map(_hyphenated, words)], namespace)


def _hyphenated(word: str) -> str:
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word


def random_uuid() -> str:
    return uuid4().hex
