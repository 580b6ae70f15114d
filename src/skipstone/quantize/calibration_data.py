"""The prompts that a model is calibrated on. The model samples the rest of each sequence."""

from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple, TypeVar

from skipstone.checkpoint.files import names_in, tokenizer_files
from skipstone.checkpoint.reader import Checkpoint
from skipstone.datafiles.text import DataFileError, read_text
from skipstone.graph.plan import Plan
from skipstone.text.tokenizer import Tokenizer

SEQUENCES, MAX_LENGTH = 32, 256
_HELD_OUT_TOKENS = 1024
_MIN_WINDOW = 8
_MAX_FILE_BYTES = 2_000_000  # Of one file: far more than calibration uses.

# Unprompted, a model writes little but English prose. These steer it to other kinds of text.
_PROMPTS = (
    "The council voted on Tuesday to",
    "In 1887, the railway reached",
    '"Where have you been?" she asked.',
    "Abstract\n\nWe measure",
    "Question: How many",
    "Here is how to do it, step by step:\n\n1.",
    "Let $f(x) =",
    "import os\nimport sys\n\n\ndef",
    "class Node:\n    def __init__(self",
    "#include <vector>\n\nint",
    "export async function",
    '{\n  "name": "',
    "SELECT name, COUNT(*) FROM",
    "Im vergangenen Winter blieb der See zum ersten Mal seit Jahren",
    "Le marché du village ouvre chaque samedi, même quand",
    "El año pasado, los vecinos del barrio decidieron",
    "La biblioteca della città conserva ancora oggi",
    "Depois de muitos anos de obras, a ponte",
    "Зимой в нашем городе почти всегда",
    "这座城市最有名的是",
    "この町でいちばん古い店は",
)

_Item = TypeVar("_Item")


class Samples(NamedTuple):
    length: int  # That each sequence is continued to.
    prompts: list[list[int]]
    held_out: list[list[int]]  # Of the user's text, if there is any. Calibration never sees them.


def choose_samples(checkpoint: Checkpoint, plan: Plan, texts: Sequence[Path] = ()) -> Samples:
    tokenizer = Tokenizer.load(checkpoint.folder)
    # Eight tokens for each input channel of the widest linear op are plenty.
    widest = max(op.source.width for op in plan.linears)
    length = min(max(64, 8 * widest // SEQUENCES), MAX_LENGTH, plan.context)
    from_text, held_out = _choose_windows(texts, tokenizer, length) if texts else ([], [])
    own = [tokenizer.encode(text) for text in _PROMPTS]
    # An EOS token leads into a new chat turn. The other prompts are spread over the vocabulary.
    start, vocabulary = tokenizer.prefix_ids, plan.head.out.width
    own += [[*start, end] for end in 4 * [tokenizer.eos_token_id] if end is not None]
    own += _spread(start, vocabulary, SEQUENCES - len(own))

    def in_vocabulary(sequences: list[list[int]]) -> list[list[int]]:
        return [[token for token in tokens if token < vocabulary] or [0] for tokens in sequences]

    prompts = from_text + _pick_evenly(own, SEQUENCES - len(from_text))
    return Samples(length, in_vocabulary(prompts), in_vocabulary(held_out))


def spread_prompts(checkpoint: Checkpoint, vocabulary: int, count: int) -> list[list[int]]:
    """Prompts from all over the vocabulary lead into prose, code and other languages.

    They start with the BOS token, if there is one: a model trained with it writes noise without.
    """
    folder = checkpoint.folder
    start = Tokenizer.load(folder).prefix_ids if tokenizer_files(names_in(folder)) else []
    return _spread([token for token in start if token < vocabulary], vocabulary, count)


def _spread(start: list[int], vocabulary: int, count: int) -> list[list[int]]:
    return [[*start, (2 * i + 1) * vocabulary // (2 * count)] for i in range(count)]


def _choose_windows(
    texts: Sequence[Path], tokenizer: Tokenizer, length: int
) -> tuple[list[list[int]], list[list[int]]]:
    """Windows to calibrate on, and others to measure on. The files take turns to give one."""
    max_held = _HELD_OUT_TOKENS // length
    wanted = SEQUENCES + max_held
    by_file = [_pick_evenly(_split_file(file, tokenizer, length), wanted) for file in texts]
    shares = [0] * len(texts)
    turns = zip_longest(*([index] * len(windows) for index, windows in enumerate(by_file)))
    for index in [index for turn in turns for index in turn if index is not None][:wanted]:
        shares[index] += 1
    chosen = (
        w for windows, n in zip(by_file, shares, strict=True) for w in _pick_evenly(windows, n)
    )
    distinct = list(dict.fromkeys(map(tuple, chosen)))  # A repeat must not be on both sides.
    if len(distinct) < 2:
        raise DataFileError(
            f"The text is too short to calibrate on one part and measure on another. Give more "
            f"than {2 * length:,} tokens, ideally {wanted * length:,}, or leave out --text."
        )
    held = _pick_evenly(distinct, max(1, len(distinct) * max_held // wanted))
    return [list(w) for w in distinct if w not in held], [list(w) for w in held]


def _split_file(file: Path, tokenizer: Tokenizer, length: int) -> list[list[int]]:
    ids = tokenizer.encode(read_text(file, _MAX_FILE_BYTES).strip(), add_special_tokens=False)
    if len(ids) < _MIN_WINDOW:
        raise DataFileError(f"{file} holds next to no text. Leave it out.")
    start = tokenizer.prefix_ids  # A model that is trained with a BOS token needs one.
    step = max(1, length - len(start))
    return [start + ids[at : at + step] for at in range(0, len(ids) - _MIN_WINDOW + 1, step)]


def _pick_evenly(items: Sequence[_Item], count: int) -> list[_Item]:
    count = min(count, len(items))
    return [items[(2 * i + 1) * len(items) // (2 * count)] for i in range(count)]
