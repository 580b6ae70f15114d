"""A small vocabulary with tokens of several bytes, which is where forcing and healing get hard."""

import tokenizers
from tokenizers import decoders, models

from skipstone.text.tokenizer import Tokenizer
from tests.engine.driver import Driver
from tests.fake_backend import END, FakeBackend

MERGES = [
    *("a b", "ab c", "b c", "c .", "a .", ". .", "n a", "m e", "na me", "t r", "u e", "tr ue"),
    *('{ "', '" :', '" ,', '" }', "E N", "D !", "> {", "> \n", "< /", "th in", "t h", "i n"),
    *("1 2", "0 0", "w a", "i t", "wa it", "it ,", "/ /", ": //"),
]


def _tokenizer():
    vocab = {chr(byte) if byte < 128 else f"<0x{byte:02X}>": byte for byte in range(256)}
    vocab["<|end|>"] = END
    merges = [tuple(merge.split(" ")) for merge in MERGES]
    vocab |= {"".join(pair): END + 1 + at for at, pair in enumerate(merges)}
    core = tokenizers.Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    core.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    core.add_special_tokens(["<|end|>"])
    return Tokenizer(core, {"eos_token": "<|end|>"})


PIECES = _tokenizer()
WIDTH = PIECES.vocab_size + 7  # Logits are often wider than the vocabulary.
PROMPT = PIECES.encode("Go on:")


def wanting(text):
    """A script for a model that would write `text` and end, as far as it is let."""

    def script(history):
        written = b"".join(map(PIECES.token_bytes, history[len(PROMPT) :])).decode(errors="replace")
        for goal in [text] if isinstance(text, str) else text:
            if goal.startswith(written):
                return [*PIECES.encode(goal[len(written) :]), END][0]
        return END

    return script


def driver(text=None, *, drafter=None, max_rows=128, **options):
    """With a list of texts, the model goes on with the first that fits what is written."""
    backend = FakeBackend(WIDTH, script=text and wanting(text), **options)
    return Driver(backend, PIECES, drafter=drafter, max_rows=max_rows)


def run(text=None, **options):
    return driver(text).run(PROMPT, **{"max_tokens": 100, **options})
