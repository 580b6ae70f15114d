"""Small runs on the tiny model."""

import random

from safetensors.numpy import load_file

from skipstone.train.options import TrainOptions
from skipstone.train.pipeline import train
from tests.batch.jobs import write_lines
from tests.tiny import WORDS

SMALL = {"max_tokens": 24, "epochs": 1, "threads": 1, "device": "cpu", "measure": False}


def silent(_stage, _done, _total):
    pass


def questions(count, seed=0):
    rng = random.Random(seed)
    return [f"Hello{''.join(rng.choices(WORDS[:5], k=3))} {number}" for number in range(count)]


def write_prompts(file, count):
    return write_lines(file, [{"question": text} for text in questions(count)])


def run(model, out, *prompts, **options):
    return train(
        TrainOptions(model=str(model), out=out, prompts=prompts, **SMALL | options), silent
    )


def examples(out, kind="*"):
    """By file: those to train on, those held out, or both."""
    return {file: load_file(file) for file in sorted(out.glob(f"training/{kind}/*.safetensors"))}
