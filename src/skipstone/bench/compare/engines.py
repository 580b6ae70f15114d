"""The sides of a comparison that take requests: Skipstone in this process, and any server."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from http import HTTPStatus
from typing import Any, NamedTuple, Protocol

from skipstone.bench import quality
from skipstone.bench.harness import workloads
from skipstone.bench.harness.model import Words, cost_of, find_model, open_backend
from skipstone.bench.harness.results import BenchError, Subject
from skipstone.bench.harness.servers import Address, run_server, skipstone_command
from skipstone.bench.harness.streams import TimedReply
from skipstone.bench.harness.workloads import Arrivals, Load, Rates
from skipstone.bench.machine import ModelCost
from skipstone.bench.quality.scoring import Text
from skipstone.engine.host.stream import Stream
from skipstone.load_options import LoadOptions
from skipstone.loaded import LoadedModel
from skipstone.text.tokenizer import Tokenizer
from skipstone.types import Progress, Request, SamplingParams

SKIPSTONE = "Skipstone"
_WARM_UP = Load(1, 16, 4)  # Enough to bring every weight into memory.


class Name(NamedTuple):
    engine: str
    format: str
    setting: str = ""  # One of the ways in which the engine runs this format.

    def __str__(self) -> str:
        return f"{self.engine} {self.format}".strip() + f", {self.setting}" * bool(self.setting)


class Side(Protocol):
    name: Name
    small: bool  # Whether its weights have under 8 bits.

    def open(self, stack: ExitStack, progress: Progress) -> None:
        """Get ready for turns, which may take minutes. `stack` ends whatever that starts."""

    def run(self, load: Load) -> Rates: ...

    def score(self, texts: Sequence[Text], progress: Progress) -> list[dict[str, Any]]:
        """Its quality on each text; nothing, if that cannot be measured."""


class Served:
    """An OpenAI-compatible server: one that runs, or a command that starts one."""

    small = False

    def __init__(self, name: Name, server: Address | Sequence[str], words: Words) -> None:
        self.name = name
        self._server = server
        self._words = words
        self._plain = False

    def open(self, stack: ExitStack, progress: Progress) -> None:
        if isinstance(self._server, Address):
            self._address = self._server
        else:
            self._address = stack.enter_context(run_server(self.name.engine, self._server)).address
        self._model_id = self._address.model_id()
        try:
            self._send(_WARM_UP)
        except BenchError as error:
            if getattr(error.__cause__, "status_code", None) != HTTPStatus.UNPROCESSABLE_ENTITY:
                raise
            self._plain = True
            self._send(_WARM_UP)

    def _send(self, load: Load) -> list[TimedReply]:
        return workloads.run_load(
            self._address, self._model_id, load, self._words, plain=self._plain
        )

    def run(self, load: Load) -> Rates:
        replies = self._send(load)
        streams = [workloads.arrivals(reply, self._words.forced_text) for reply in replies]
        return workloads.rates(self._address.label, load, replies[0].sent_at, streams)

    def score(self, texts: Sequence[Text], progress: Progress) -> list[dict[str, Any]]:
        return []


class Own:
    """Skipstone's whole engine, in this process or, beside a peer's server, in a server too."""

    cost: ModelCost

    def __init__(self, label: str, subject: Subject, words: Words, *, served: bool) -> None:
        self.name = Name(SKIPSTONE, label, "over HTTP" * served)
        self.small = subject.quantization not in ("q8", "none")
        self.subject = subject
        self.words = words
        self._served = Served(self.name, skipstone_command(subject), words) if served else None

    def open(self, stack: ExitStack, progress: Progress) -> None:
        checkpoint = find_model(self.subject.model, progress)
        tokenizer = Tokenizer.load(checkpoint.folder)
        self.backend = open_backend(checkpoint, self.subject, progress, prefix_cache=False)
        self.model = LoadedModel(self.subject.model, self.backend, tokenizer)
        stack.enter_context(closing(self.model))
        self.cost = cost_of(self.backend)
        run_in_process(self.model, _WARM_UP, self.words)
        if self._served:
            self._served.open(stack, progress)

    def run(self, load: Load) -> Rates:
        if self._served:
            return self._served.run(load)
        return run_in_process(self.model, load, self.words)

    def score(self, texts: Sequence[Text], progress: Progress) -> list[dict[str, Any]]:
        return quality.score_format(str(self.name), self.subject, texts, progress)


def on_torch(model: str, options: LoadOptions, words: Words) -> Served:
    """Skipstone's server on the PyTorch back end. It has no limit to be set against."""
    flags = ["--backend", "torch", "--device", options.device]
    flags += ["--trust-remote-code"] * options.trust_remote_code
    command = skipstone_command(Subject(model, "none", options.threads), *flags)
    return Served(Name(SKIPSTONE, "on PyTorch", "over HTTP"), command, words)


def run_in_process(model: LoadedModel, load: Load, words: Words) -> Rates:
    """The same requests that a server gets, read by an event loop."""
    params = SamplingParams(
        max_tokens=load.new_tokens,
        temperature=0,
        ignore_eos=True,
        logit_bias={words.forced_id: 100},
    )
    prompts = [words.prompt(load.prompt_tokens) for _ in range(load.streams)]
    requests = [Request(id="bench", prompt=prompt, params=params) for prompt in prompts]
    return workloads.rates("The engine", load, *asyncio.run(_read_all(model.submit, requests)))


async def _read_all(
    submit: Callable[[Request], Stream], requests: Sequence[Request]
) -> tuple[float, list[Arrivals]]:
    async def read(stream: Stream) -> Arrivals:
        with stream:
            return [(time.perf_counter(), len(delta.token_ids)) async for delta in stream]

    sent_at = time.perf_counter()
    return sent_at, await asyncio.gather(*[read(submit(request)) for request in requests])
