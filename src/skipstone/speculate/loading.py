"""Finds a drafter's checkpoint by its name, and checks it against the target."""

import os
import re
from pathlib import Path

from skipstone.backends.draft_plan import check_drafter_config, wrong_target_error
from skipstone.checkpoint.files import SPECULATOR_KEY
from skipstone.checkpoint.hub import resolve_model
from skipstone.checkpoint.reader import Checkpoint
from skipstone.errors import ConfigError, ModelError
from skipstone.text.tokenizer import Tokenizer
from skipstone.types import Progress


def find_drafter(name: str | Path, progress: Progress | None) -> Checkpoint:
    # A mistyped "auto" or "off" should not be looked for on the Hub.
    if isinstance(name, str) and re.fullmatch(r"[\w-]*", name) and not os.path.lexists(name):
        raise ConfigError(
            f'`speculate` must be "auto", "off", or a drafter\'s path or name, not {name!r}.'
        )
    try:
        return Checkpoint(resolve_model(name, progress, check=check_drafter_config))
    except ModelError as error:
        raise ModelError(f"Cannot load the drafter. {error}") from error


def check_vocabulary(drafter: Checkpoint, target: Tokenizer) -> None:
    """A draft model's ids must match the target's. A head has no tokenizer of its own."""
    if SPECULATOR_KEY in drafter.config:
        return
    own = Tokenizer.load(drafter.folder)
    for token in range(min(own.vocab_size, target.vocab_size)):
        theirs, ours = own.token_bytes(token), target.token_bytes(token)
        # Fine-tunes rename the special tokens that their base left spare.
        if theirs != ours and token not in target.special_tokens:
            raise wrong_target_error(
                drafter, f"its token {token} is {theirs!r}, and this model's is {ours!r}"
            )
