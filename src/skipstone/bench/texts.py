"""Reading the texts that quality is measured on, as people save them, and cutting them up."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from skipstone.bench.harness.results import BenchError
from skipstone.datafiles import text
from skipstone.text.tokenizer import Tokenizer

# More than a token of any real text takes, so a large corpus is never read whole.
_BYTES_PER_TOKEN = 256


def read_text(file: Path, max_bytes: int) -> str:
    """The start of the file, the same whatever its byte-order mark and line ends."""
    try:
        return text.read_text(file, max_bytes).strip()
    except text.DataFileError as error:
        raise BenchError(str(error)) from error


def read_windows(file: Path, tokenizer: Tokenizer, tokens: int, context: int) -> NDArray[np.int32]:
    """The text's first `tokens` tokens, in whole windows: [windows, context]."""
    ids = tokenizer.encode(read_text(file, tokens * _BYTES_PER_TOKEN), add_special_tokens=False)
    # A model that is trained with a BOS token needs one at the start of every window.
    start = tokenizer.opening
    step = context - len(start)
    count = min(tokens // context, len(ids) // step)
    if count == 0:
        raise BenchError(
            f"{file} has {len(ids)} tokens, fewer than one window of {context}. Give a longer "
            "text, or a smaller --context."
        )
    return np.array([start + ids[i * step : (i + 1) * step] for i in range(count)], np.int32)
