"""The float32 reference from transformers. No other benchmark imports torch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from skipstone.backends.protocol import Floats


@contextmanager
def open_transformers(folder: Path, threads: int) -> Iterator[Callable[[list[int], int], Floats]]:
    """A function that gives the logits of the last `rows` positions of `tokens`."""
    torch.set_num_threads(threads)
    logging: Any = transformers.utils.logging
    logging.disable_progress_bar()
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def predict(tokens: list[int], rows: int) -> Floats:
        with torch.inference_mode():
            output = model(torch.tensor([tokens]), use_cache=False, logits_to_keep=rows)
        return np.asarray(output.logits[0], np.float32)

    try:
        yield predict
    finally:
        model = None  # Frees gigabytes for the next model, while the caller still holds `predict`.
