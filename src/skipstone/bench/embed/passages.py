"""The texts that the embedding benchmark sends: passages of 20 to 120 words, and short queries."""

import random
from collections.abc import Iterator
from pathlib import Path

from skipstone.bench.harness.results import BenchError
from skipstone.datafiles.prompts import read_prompts

MIN_WORDS, MAX_WORDS = 20, 120
_QUERY_WORDS = 8
_WORDS = (
    "the of and a to in is that for on with as was by at from it this which after before between "
    "river harbour village council market railway winter harvest engine library museum garden "
    "report season bridge island mountain company teacher doctor village letter evening history "
    "opened carried measured decided followed repaired explained crossed gathered announced "
    "northern ancient narrow public early several quiet heavy local unexpected considerable "
    "lighthouse timetable watershed apprenticeship 1874 2019 forty kilometres percent"
)


def make_passages(file: Path | None, field: str | None, count: int) -> list[str]:
    """The same passages on every run: cut from the file's texts, or else made of random words."""
    rng = random.Random(0)
    if file is None:
        return [_sentences(rng, rng.randint(MIN_WORDS, MAX_WORDS)) for _ in range(count)]
    texts = (prompt.text or "" for prompt in read_prompts(file, field))
    passages = [passage for text in texts for passage in _cut(rng, text.split())]
    if not passages:
        raise BenchError(f"No text in {file} has {MIN_WORDS} words. Give longer ones.")
    return rng.sample(passages, min(count, len(passages)))


def query_for(passage: str) -> str:
    return " ".join(passage.split()[:_QUERY_WORDS])


def _cut(rng: random.Random, words: list[str]) -> Iterator[str]:
    start = 0
    while len(words) - start >= MIN_WORDS:
        stop = start + rng.randint(MIN_WORDS, MAX_WORDS)
        yield " ".join(words[start:stop])
        start = stop


def _sentences(rng: random.Random, count: int) -> str:
    words = rng.choices(_WORDS.split(), k=count)
    return " ".join(" ".join(words[at : at + 12]).capitalize() + "." for at in range(0, count, 12))
