"""Reading the texts that quality is measured on, as people save them, and cutting them up."""

import codecs
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from skipstone.bench.report import BenchError
from skipstone.text.tokenizer import Tokenizer

# UTF-32's little-endian mark begins with UTF-16's, so it goes first.
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
# More than a token of any real text takes, so a large corpus is never read whole.
_BYTES_PER_TOKEN = 256


def read_text(file: Path, max_bytes: int) -> str:
    """The start of the file, the same whatever its byte-order mark and line ends."""
    try:
        with file.open("rb") as stream:
            data = stream.read(max_bytes)
    except OSError as error:
        raise BenchError(f"Cannot read {file}: {error.strerror}. Check the path.") from error
    encoding = next((name for marks, name in _MARKS if data.startswith(marks)), "utf-8-sig")
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(data, final=len(data) < max_bytes)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BenchError(f"{file} is not Unicode text at line {line}. Save it as UTF-8.") from error
    if "\0" in text:
        raise BenchError(f"{file} holds zero bytes, so it is not plain text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n").strip()


def read_windows(file: Path, tokenizer: Tokenizer, tokens: int, context: int) -> NDArray[np.int32]:
    """The text's first `tokens` tokens, in whole windows: [windows, context]."""
    ids = tokenizer.encode(read_text(file, tokens * _BYTES_PER_TOKEN), add_special_tokens=False)
    # A model that is trained with a BOS token needs one at the start of every window.
    start = tokenizer.encode("")[:1]
    step = context - len(start)
    count = min(tokens // context, len(ids) // step)
    if count == 0:
        raise BenchError(
            f"{file} has {len(ids)} tokens, fewer than one window of {context}. Give a longer "
            "text, or a smaller --context."
        )
    return np.array([start + ids[i * step : (i + 1) * step] for i in range(count)], np.int32)
