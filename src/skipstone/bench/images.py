"""The time to the first token of a question about a picture, beside transformers'."""

import base64
import io
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from skipstone.bench.harness.children import require_package, run_child
from skipstone.bench.harness.model import BenchSpec, PackedModel
from skipstone.bench.harness.results import BenchError, Report, new_report
from skipstone.bench.harness.rounds import interleave, ratio_spread, spread
from skipstone.bench.harness.servers import ServerAddress
from skipstone.bench.harness.tables import Drawing, format_spread, new_table
from skipstone.types import Progress

_QUESTION, _OTHER_QUESTION = "What does this picture show?", "Which colours stand out in it?"
_PEER = "transformers"
_TITLES = {
    "new": "Skipstone, a new picture",
    "other_question": "The same picture, another question",
    "repeated": "The same picture and question",
    _PEER: "transformers, a new picture",
}
_METHOD = (
    "A time runs from the picture's file to the first token: a greedy request for one token to "
    "/v1/chat/completions, with the picture in a data URL. Each round changes the low bits of "
    "every pixel, so that no cache has seen any part of it. Then the picture is sent twice more.",
    "transformers runs the model's own processor and `generate` in float32, on the same file and "
    "threads, in a process that sleeps between its trials. Both have had another picture before "
    "the first round. Their order changes every round, and ratios are taken within a round.",
)


class FirstToken(NamedTuple):
    seconds: float
    prompt_tokens: int


def measure(args: Namespace, progress: Progress) -> Report:
    if has_peer := "torch" in args.peers:
        require_package("transformers", "transformers torch")
    if args.rounds > 255:  # Each has its own 8 bits to change.
        raise BenchError("This benchmark has pictures for 255 rounds. Lower --rounds.")
    picture, file_format = _read_picture(args.image) if args.image else (_draw_picture(), "PNG")
    warm_up, *files = (_variant(picture, file_format, bits) for bits in range(args.rounds + 1))
    model = PackedModel(BenchSpec.from_args(args), progress)
    with model.spec.serve() as server, ExitStack() as stack:
        ask = partial(_ask_server, server.address, file_format)
        trials: dict[str, Callable[[bytes], dict[str, FirstToken]]] = {
            "Skipstone": lambda file: {
                "new": ask(file, _QUESTION),
                "other_question": ask(file, _OTHER_QUESTION),
                "repeated": ask(file, _QUESTION),
            }
        }
        if has_peer:
            peer = stack.enter_context(
                run_child(_PEER, _load_peer, model.folder, model.info.threads)
            )
            trials[_PEER] = lambda file: {_PEER: peer(file, _QUESTION)}
        interleave(trials, [warm_up], "Warming up", progress)
        results = interleave(trials, files, "Measuring", progress)
    by_case = {
        case: [each[case] for each in rounds] for rounds in results.values() for case in rounds[0]
    }
    seconds = {case: [each.seconds for each in rounds] for case, rounds in by_case.items()}
    cases: dict[str, dict[str, Any]] = {
        case: {"prompt_tokens": rounds[0].prompt_tokens, "seconds": spread(seconds[case])}
        for case, rounds in by_case.items()
    }
    for case in cases if has_peer else ():
        cases[case]["times_sooner"] = ratio_spread(seconds[_PEER], seconds[case])
    return new_report(
        "images",
        _METHOD[: 2 if has_peer else 1],
        **model.facts,
        rounds=args.rounds,
        image={"width": picture.width, "height": picture.height, "format": file_format},
        cases=cases,
    )


def _read_picture(file: Path) -> tuple[Image.Image, str]:
    try:
        with Image.open(file) as image:
            file_format = "JPEG" if image.format in ("JPEG", "MPO") else "PNG"
            return ImageOps.exif_transpose(image).convert("RGB"), file_format
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise BenchError(f"Cannot read the picture {file} ({error}). Check --image.") from error


def _draw_picture() -> Image.Image:
    """A bar chart, at the size of a screenshot."""
    picture = Image.new("RGB", (1280, 720), "white")
    pen = ImageDraw.Draw(picture)
    pen.text((60, 30), "Rainfall by month", "black", font_size=40)
    for month, height in enumerate(np.random.default_rng(0).integers(80, 520, 12).tolist()):
        left = 60 + 98 * month
        pen.rectangle((left, 660 - height, left + 70, 660), (20 * month, 110, 220 - 12 * month))
        pen.text((left + 20, 670), str(month + 1), "black", font_size=24)
    return picture


def _variant(picture: Image.Image, file_format: str, bits: int) -> bytes:
    file = io.BytesIO()
    picture.point(lambda value: value ^ bits).save(file, file_format, quality=95)
    return file.getvalue()


def _ask_server(address: ServerAddress, file_format: str, file: bytes, question: str) -> FirstToken:
    body = {"model": address.model_id, "max_tokens": 1, "temperature": 0}
    start = time.perf_counter()
    url = f"data:image/{file_format.lower()};base64,{base64.b64encode(file).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    body["messages"] = [{"role": "user", "content": content}]
    reply = address.post("chat/completions", body)
    return FirstToken(time.perf_counter() - start, reply["usage"]["prompt_tokens"])


def _load_peer(folder: Path, threads: int) -> Callable[[bytes, str], FirstToken]:
    """Runs in the peer's process."""
    torch, transformers = import_module("torch"), import_module("transformers")
    torch.set_num_threads(threads)
    transformers.utils.logging.disable_progress_bar()
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)

    def ask(file: bytes, question: str) -> FirstToken:
        start = time.perf_counter()
        content = [{"type": "image"}, {"type": "text", "text": question}]
        messages = [{"role": "user", "content": content}]
        prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
        picture = Image.open(io.BytesIO(file))
        inputs = processor(
            text=prompt, images=[picture], add_special_tokens=False, return_tensors="pt"
        )
        with torch.inference_mode():
            model.generate(**inputs, max_new_tokens=1, do_sample=False)
        return FirstToken(time.perf_counter() - start, inputs["input_ids"].shape[1])

    return ask


def draw(report: Report) -> Drawing:
    yield "The picture is a {format} of {width} by {height} pixels.".format_map(report["image"])
    table = new_table("Request", "Prompt tokens", "First token, s", "Times sooner")
    for case, figures in report["cases"].items():
        sooner = figures.get("times_sooner") if case != _PEER else None
        table.add_row(
            _TITLES[case],
            f"{figures['prompt_tokens']:,}",
            format_spread(figures["seconds"], ".3f"),
            format_spread(sooner, ".2f") if sooner else "",
        )
    yield table
