"""Runs llama.cpp's converter once for each line of arguments on stdin, a JSON list."""

import json
import logging
import runpy
import sys
import traceback
from pathlib import Path

source = Path(sys.argv[1])
sys.path[:0] = [str(source), str(source / "gguf-py")]

from conversion.base import TextModel  # noqa: E402
from conversion.gemma import Gemma2Model  # noqa: E402

# It knows tokenizers by a hash, and so cannot know the tests' own.
TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
Gemma2Model.set_vocab = TextModel._set_vocab_gpt2  # It would ask for a tokenizer.model.
logging.disable(logging.INFO)
for line in sys.stdin:
    sys.argv = [str(source / "convert_hf_to_gguf.py"), *json.loads(line)]
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except (Exception, SystemExit):  # The case's own test then finds no file.
        traceback.print_exc()
