"""Constraints on a file of JSON Schemas: how many compile, what they accept, and how fast."""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from skipstone.bench.harness.results import BenchError, Report, Subject, new_report, settle, spread
from skipstone.bench.harness.servers import Address, run_server, split_server_command
from skipstone.bench.schemas.cases import PROMPT_CHARS, Case, why_rejected, why_unfinished
from skipstone.engine.host.stream import Stream
from skipstone.errors import EngineError, RequestError
from skipstone.loaded import LoadedModel, load_model
from skipstone.types import Constraint, Progress, Request, SamplingParams, Usage

_METHODS = {
    "coverage": "Each instance is written as `json.dumps` writes it and read by the compiled "
    "grammar, in the model's tokens. Instances of schemas that were refused are not counted.",
    "replies": f"The model is shown the first {PROMPT_CHARS} characters of each schema and asked "
    "for an example, greedily. `jsonschema` judges each reply that finishes.",
    "speed": "One reply at a time, with its prompt already cached and speculation off. The sides "
    "take turns on each schema, and the first changes each time. Without fast-forward the same "
    "tokens come at one ordinary, masked pass each. Rates are all tokens over all time, in "
    "process for Skipstone and by one unstreamed request for a peer, which writes its own text. "
    "Unhidden time is all that the engine's thread spends on the grammar or waits for masks.",
}
_BATCH = 32


class _Timed(NamedTuple):
    seconds: float
    tokens: int
    text: str
    finished: bool
    usage: Usage | None = None


def bench_schemas(
    subject: Subject,
    cases: Sequence[Case],
    checks: Sequence[str],
    *,
    max_tokens: int,
    peer_url: str | None = None,
    peer_command: str | None = None,
    progress: Progress,
) -> Report:
    peer = None if peer_url is None else Address.from_url("The peer", peer_url)
    peer_words = None if peer_command is None else split_server_command(peer_command)
    if (peer or peer_command) and "speed" not in checks:
        raise BenchError("A peer takes part only in the speed check. Add it to --checks.")
    with ExitStack() as stack:
        options: dict[str, Any] = {"quantization": subject.quantization, "threads": subject.threads}
        model = load_model(subject.model, **options, speculate="off", progress=progress)
        stack.enter_context(closing(model))
        coverage, usable = _coverage(model, cases, progress)
        results: dict[str, Any] = {"coverage": coverage if "coverage" in checks else None}
        results["replies"] = results["speed"] = None
        if "replies" in checks:
            results["replies"] = _replies(model, usable, max_tokens, progress)
        if "speed" in checks and usable:
            if peer_words:
                peer = stack.enter_context(run_server("The peer", peer_words)).address
            results["speed"] = _speed(model, usable, max_tokens, peer, progress)
    return new_report(
        "schemas",
        [_METHODS[check] for check in checks],
        model=subject.model,
        quantization=subject.quantization,
        threads=model.info.threads,
        peer=peer_url or peer_command,
        max_tokens=max_tokens,
        **results,
    )


def _coverage(
    model: LoadedModel, cases: Sequence[Case], progress: Progress
) -> tuple[dict[str, Any], list[Case]]:
    refused: dict[str, list[str]] = defaultdict(list)
    rejected: dict[str, list[str]] = defaultdict(list)
    usable, let_through, valid, invalid = [], [], 0, 0
    for done, case in enumerate(cases):
        progress("Compiling", done, len(cases))
        try:
            read = model.compiler.reader(Constraint(json=case.schema))
        except RequestError as error:
            refused[str(error).partition(". ")[0][:100]].append(case.id)
            continue
        usable.append(case)
        for is_valid, text in case.instances:
            valid, invalid = valid + is_valid, invalid + (not is_valid)
            stuck_at = read(text)
            if is_valid and stuck_at is not None:
                rejected[why_rejected(text, stuck_at)].append(case.id)
            elif not is_valid and stuck_at is None:
                let_through.append(case.id)
    progress("Compiling", len(cases), len(cases))
    return {
        "schemas": len(cases),
        "compiled": len(usable),
        "refused": dict(refused),
        "valid_instances": valid,
        "valid_accepted": valid - sum(map(len, rejected.values())),
        "valid_rejected": dict(rejected),
        "invalid_instances": invalid,
        "invalid_accepted": let_through,
    }, usable


def _request(model: LoadedModel, case: Case, max_tokens: int) -> Request:
    prompt = model.chat.prompt(case.messages)
    params = SamplingParams(
        max_tokens=max_tokens, temperature=0, constraint=Constraint(json=case.schema)
    )
    return model.check(
        Request(id="bench", prompt=prompt.token_ids, params=params, markup=prompt.markup)
    )


def _replies(
    model: LoadedModel, cases: Sequence[Case], max_tokens: int, progress: Progress
) -> dict[str, Any]:
    unfinished: dict[str, list[str]] = defaultdict(list)
    verdicts: dict[str, dict[str, str]] = {"valid": {}, "invalid": {}, "unjudged": {}}
    streams: dict[int, Stream] = {}
    for done, case in enumerate(cases):
        progress("Generating", done, len(cases))
        for at in range(done + len(streams), min(done + 2 * _BATCH, len(cases))):
            streams[at] = model.submit(_request(model, cases[at], max_tokens))
        try:
            choice = streams.pop(done).result().choices[0]
        except EngineError as error:
            unfinished[str(error).partition(". ")[0][:100]].append(case.id)
            continue
        if choice.finish_reason != "stop":
            unfinished[why_unfinished(choice.text)].append(case.id)
        else:
            verdict, reason = case.judge(choice.text)
            verdicts[verdict][case.id] = reason
    progress("Generating", len(cases), len(cases))
    return {
        "replies": len(cases),
        "finished": len(cases) - sum(map(len, unfinished.values())),
        "unfinished": dict(unfinished),
        "invalid": verdicts["invalid"],
        "unjudged": verdicts["unjudged"],
    }


def _speed(
    model: LoadedModel,
    cases: Sequence[Case],
    max_tokens: int,
    peer: Address | None,
    progress: Progress,
) -> dict[str, Any]:
    sides: dict[str, Callable[[Case], _Timed]] = {
        "fast_forward": partial(_ours, model, max_tokens, True),
        "one_pass_each": partial(_ours, model, max_tokens, False),
    }
    if peer:
        sides["peer"] = partial(_theirs, peer, peer.model_id(), max_tokens)
    runs: dict[str, list[_Timed]] = {side: [] for side in sides}
    for done, case in enumerate(cases):
        progress("Timing", done, len(cases))
        for side in list(sides)[:: -1 if done % 2 else 1]:
            settle()
            runs[side].append(sides[side](case))
    progress("Timing", len(cases), len(cases))
    pairs = list(zip(runs["fast_forward"], runs["one_pass_each"], strict=True))
    if any(fast.text != slow.text for fast, slow in pairs):
        raise BenchError("Fast-forward changed a reply, so its speed means nothing. Report this.")
    usage = sum((run.usage for run in runs["fast_forward"] if run.usage), Usage())
    return {
        "replies": len(cases),
        "sides": {side: _summary(cases, timed) for side, timed in runs.items()},
        "ratio": sum(slow.seconds for _, slow in pairs) / sum(fast.seconds for fast, _ in pairs),
        "ratio_by_reply": spread([slow.seconds / fast.seconds for fast, slow in pairs]),
        "tokens_per_pass": usage.completion_tokens / usage.forward_passes,
        "forced_share": usage.token_savings,
        "mask_share": sum(usage.mask_times_ms) / usage.total_latency_ms,
        "unhidden_mask_share": sum(usage.mask_overheads_ms) / usage.total_latency_ms,
    }


def _summary(cases: Sequence[Case], timed: Sequence[_Timed]) -> dict[str, Any]:
    finished = [(case, run) for case, run in zip(cases, timed, strict=True) if run.finished]
    seconds = sum(run.seconds for run in timed)
    return {
        "tokens": sum(run.tokens for run in timed),
        "seconds": seconds,
        "tokens_per_s": sum(run.tokens for run in timed) / seconds if seconds else None,
        "refused": sum(not run.tokens for run in timed),
        "finished": len(finished),
        "valid": sum(case.judge(run.text)[0] == "valid" for case, run in finished),
    }


def _ours(model: LoadedModel, max_tokens: int, fast_forward: bool, case: Case) -> _Timed:
    request = _request(model, case, max_tokens)
    model.submit(replace(request, params=replace(request.params, max_tokens=0))).result()
    request = replace(request, params=replace(request.params, fast_forward=fast_forward))
    started = time.perf_counter()
    done = model.submit(request).result()
    finished = done.choices[0].finish_reason == "stop"
    seconds = time.perf_counter() - started
    return _Timed(seconds, done.usage.completion_tokens, done.text, finished, done.usage)


def _theirs(peer: Address, model_id: str, max_tokens: int, case: Case) -> _Timed:
    def ask(**fields: Any) -> tuple[int, bytes]:
        body = {"model": model_id, "messages": case.messages, "temperature": 0, **fields}
        return peer.fetch(f"{peer.api}/chat/completions", json.dumps(body).encode())

    ask(max_tokens=1)
    form = {"type": "json_schema", "json_schema": {"name": "reply", "schema": case.schema}}
    started = time.perf_counter()
    status, body = ask(max_tokens=max_tokens, response_format=form)
    seconds = time.perf_counter() - started
    if status != 200:
        return _Timed(0.0, 0, "", False)
    try:
        reply = json.loads(body)
        choice, tokens = reply["choices"][0], int(reply["usage"]["completion_tokens"])
        text = choice["message"]["content"] or ""
        return _Timed(seconds, tokens, text, choice["finish_reason"] == "stop")
    except (ValueError, LookupError, TypeError) as error:
        raise BenchError(f"The peer's reply is not a chat completion ({error!r}).") from error
