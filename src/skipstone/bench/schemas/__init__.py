"""Constraints on a file of JSON Schemas: how many compile, what they accept, and how fast."""

import json
import re
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from skipstone.bench.harness.model import BenchSpec
from skipstone.bench.harness.results import BenchError, Report, new_report
from skipstone.bench.harness.rounds import interleave, spread, track
from skipstone.bench.harness.servers import ServerAddress, run_server, split_server_command
from skipstone.bench.harness.tables import Drawing, new_table
from skipstone.bench.schemas.cases import PROMPT_CHARS, SchemaCase, read_cases
from skipstone.bench.schemas.tools import FORMATS, check_tools
from skipstone.engine.host.stream import Stream
from skipstone.errors import EngineError, RequestError
from skipstone.loaded import LoadedModel
from skipstone.types import Constraint, Progress, Request, SamplingParams, Usage

_METHODS = {
    "coverage": "Each instance is written as `json.dumps` writes it and read by the compiled "
    "grammar, in the model's tokens. Instances of schemas that were refused are not counted.",
    "replies": f"The model is shown the first {PROMPT_CHARS} characters of each schema and asked "
    "for an example, greedily. `jsonschema` judges each reply that finishes.",
    "tools": "Each schema is a required tool's parameters. Without `strict`, its valid objects are "
    "written as calls, which the grammar must accept and the parser read back. With `strict`, "
    "seeded random walks through the grammar make calls, which `jsonschema` judges.",
    "speed": "One reply at a time, with its prompt already cached and speculation off. The sides "
    "take turns on each schema, and the first changes each time. Without fast-forward the same "
    "tokens come at one ordinary, masked pass each. Rates are all tokens over all time, in "
    "process for Skipstone and by one unstreamed request for a peer, which writes its own text. "
    "Unhidden time is all that the engine's thread spends on the grammar or waits for masks.",
}
_MAX_IN_FLIGHT = 64  # Requests of the `replies` check.
_JSON_PART = re.compile(r'"(?:\\.|[^"\\])*"(?P<key>: )?|(?P<number>-?\d[\d.eE+-]*)|\w+|, |.')


class _Generation(NamedTuple):
    seconds: float
    tokens: int
    text: str
    finished: bool
    usage: Usage | None = None


def measure(args: Namespace, progress: Progress) -> Report:
    cases = read_cases(args.schemas, args.only)[:: args.stride]
    peer = None if args.peer_url is None else ServerAddress.from_url("The peer", args.peer_url)
    peer_argv = None if args.peer_command is None else split_server_command(args.peer_command)
    if (peer or peer_argv) and "speed" not in args.checks:
        raise BenchError("A peer takes part only in the speed check. Add it to --checks.")
    spec, results = BenchSpec.from_args(args), dict.fromkeys(_METHODS)
    with closing(spec.load_model(progress)) as model, ExitStack() as stack:
        coverage, compiled = _coverage(model, cases, progress)
        if "coverage" in args.checks:
            results["coverage"] = coverage
        if "replies" in args.checks:
            results["replies"] = _replies(model, compiled, args.max_tokens, progress)
        if "tools" in args.checks:
            results["tools"] = {
                name: check_tools(model, track(cases, f"Tools in {name}", progress), name)
                for name in FORMATS
            }
        if "speed" in args.checks and compiled:
            if peer_argv:
                peer = stack.enter_context(run_server("The peer", peer_argv)).address
            results["speed"] = _speed(model, compiled, args.max_tokens, peer, progress)
    results |= {"peer": args.peer_url or args.peer_command, "max_tokens": args.max_tokens}
    method = [_METHODS[check] for check in args.checks]
    return new_report("schemas", method, **spec.describe(model.info), **results)


def _coverage(
    model: LoadedModel, cases: Sequence[SchemaCase], progress: Progress
) -> tuple[dict[str, Any], list[SchemaCase]]:
    refused: dict[str, list[str]] = defaultdict(list)
    rejected: dict[str, list[str]] = defaultdict(list)
    compiled, wrongly_accepted, valid, invalid = [], [], 0, 0
    for case in track(cases, "Compiling", progress):
        try:
            read = model.compiler.reader(Constraint(json=case.schema))
        except RequestError as error:
            refused[str(error).partition(". ")[0][:100]].append(case.id)
            continue
        compiled.append(case)
        for is_valid, text in case.instances:
            valid, invalid = valid + is_valid, invalid + (not is_valid)
            stuck_at = read(text)
            if is_valid and stuck_at is not None:
                rejected[_rejection_reason(text, stuck_at)].append(case.id)
            elif not is_valid and stuck_at is None:
                wrongly_accepted.append(case.id)
    return {
        "schemas": len(cases),
        "compiled": len(compiled),
        "refused": dict(refused),
        "valid_instances": valid,
        "valid_accepted": valid - sum(map(len, rejected.values())),
        "valid_rejected": dict(rejected),
        "invalid_instances": invalid,
        "invalid_accepted": wrongly_accepted,
    }, compiled


def _request(model: LoadedModel, case: SchemaCase, max_tokens: int) -> Request:
    prompt = model.chat.prompt(case.messages)
    params = SamplingParams(
        max_tokens=max_tokens, temperature=0, constraint=Constraint(json=case.schema)
    )
    return model.check(
        Request(id="bench", prompt=prompt.token_ids, params=params, markers=prompt.markers)
    )


def _replies(
    model: LoadedModel, cases: Sequence[SchemaCase], max_tokens: int, progress: Progress
) -> dict[str, Any]:
    unfinished: dict[str, list[str]] = defaultdict(list)
    verdicts: dict[str, dict[str, str]] = {"valid": {}, "invalid": {}, "unjudged": {}}
    streams: dict[int, Stream] = {}
    for done, case in enumerate(track(cases, "Generating", progress)):
        for at in range(done + len(streams), min(done + _MAX_IN_FLIGHT, len(cases))):
            streams[at] = model.submit(_request(model, cases[at], max_tokens))
        try:
            choice = streams.pop(done).result().choices[0]
        except EngineError as error:
            unfinished[str(error).partition(". ")[0][:100]].append(case.id)
            continue
        if choice.finish_reason != "stop":
            unfinished[_unfinished_reason(choice.text)].append(case.id)
        else:
            verdict, reason = case.validate(choice.text)
            verdicts[verdict][case.id] = reason
    return {
        "replies": len(cases),
        "finished": len(cases) - sum(map(len, unfinished.values())),
        "unfinished": dict(unfinished),
        "invalid": verdicts["invalid"],
        "unjudged": verdicts["unjudged"],
    }


def _rejection_reason(text: str, accepted_chars: int) -> str:
    """Classify a valid instance by what stands where the grammar stopped accepting it."""
    part = next((p for p in _JSON_PART.finditer(text) if p.end() > accepted_chars), None)
    if part is None or part["key"] or part[0] in ("}", ", "):
        return "keys in another order than the schema's"
    if part["number"]:
        return "a number spelt another way, such as 1.0 for an integer"
    return "a string that breaks its format or is escaped" if part[0][0] == '"' else "another value"


def _unfinished_reason(text: str) -> str:
    # All digits count as one, so that counting upwards is a repeat too.
    plain = re.sub(r"\d", "0", text)
    return "the model repeats itself" if plain.count(plain[-24:]) > 2 else "the reply is that long"


def _speed(
    model: LoadedModel,
    cases: Sequence[SchemaCase],
    max_tokens: int,
    peer: ServerAddress | None,
    progress: Progress,
) -> dict[str, Any]:
    engines = {
        "fast_forward": partial(_generate, model, max_tokens, fast_forward=True),
        "one_pass_each": partial(_generate, model, max_tokens, fast_forward=False),
    }
    if peer:
        engines["peer"] = partial(_generate_on_peer, peer, max_tokens)
    runs = interleave(engines, cases, "Timing", progress)
    pairs = list(zip(runs["fast_forward"], runs["one_pass_each"], strict=True))
    if any(fast.text != slow.text for fast, slow in pairs):
        raise BenchError("Fast-forward changed a reply, so its speed means nothing. Report this.")
    usage = sum((run.usage for run in runs["fast_forward"] if run.usage), Usage())
    return {
        "replies": len(cases),
        "sides": {name: _summary(cases, timed) for name, timed in runs.items()},
        "ratio": sum(slow.seconds for _, slow in pairs) / sum(fast.seconds for fast, _ in pairs),
        "ratio_by_reply": spread([slow.seconds / fast.seconds for fast, slow in pairs]),
        "tokens_per_pass": usage.completion_tokens / usage.forward_passes,
        "forced_share": usage.token_savings,
        "mask_share": sum(usage.mask_times_ms) / usage.total_latency_ms,
        "unhidden_mask_share": sum(usage.mask_overheads_ms) / usage.total_latency_ms,
    }


def _summary(cases: Sequence[SchemaCase], timed: Sequence[_Generation]) -> dict[str, Any]:
    finished = [(case, run) for case, run in zip(cases, timed, strict=True) if run.finished]
    seconds = sum(run.seconds for run in timed)
    return {
        "tokens": sum(run.tokens for run in timed),
        "seconds": seconds,
        "tokens_per_s": sum(run.tokens for run in timed) / seconds if seconds else None,
        "refused": sum(not run.tokens for run in timed),
        "finished": len(finished),
        "valid": sum(case.validate(run.text)[0] == "valid" for case, run in finished),
    }


def _generate(
    model: LoadedModel, max_tokens: int, case: SchemaCase, fast_forward: bool
) -> _Generation:
    request = _request(model, case, max_tokens)
    # An untimed prefill puts the prompt in the prefix cache.
    model.submit(replace(request, params=replace(request.params, max_tokens=0))).result()
    request = replace(request, params=replace(request.params, fast_forward=fast_forward))
    started = time.perf_counter()
    done = model.submit(request).result()
    finished = done.choices[0].finish_reason == "stop"
    seconds = time.perf_counter() - started
    return _Generation(seconds, done.usage.completion_tokens, done.text, finished, done.usage)


def _generate_on_peer(peer: ServerAddress, max_tokens: int, case: SchemaCase) -> _Generation:
    def ask(**fields: Any) -> tuple[int, bytes]:
        body = {"model": peer.model_id, "messages": case.messages, "temperature": 0, **fields}
        return peer.fetch(f"{peer.api}/chat/completions", body)

    ask(max_tokens=1)  # The untimed prefill.
    form = {"type": "json_schema", "json_schema": {"name": "reply", "schema": case.schema}}
    started = time.perf_counter()
    status, body = ask(max_tokens=max_tokens, response_format=form)
    seconds = time.perf_counter() - started
    if status != 200:
        return _Generation(0.0, 0, "", False)
    try:
        reply = json.loads(body)
        choice, tokens = reply["choices"][0], int(reply["usage"]["completion_tokens"])
        text = choice["message"]["content"] or ""
        return _Generation(seconds, tokens, text, choice["finish_reason"] == "stop")
    except (ValueError, LookupError, TypeError) as error:
        raise BenchError(f"The peer's reply is not a chat completion ({error!r}).") from error


def draw(report: Report) -> Drawing:
    table = new_table("Measure", "Result")

    def share(name: str, part: int, whole: int, reasons: Mapping[str, Any] | None = None) -> None:
        table.add_row(name, f"{part:,} of {whole:,}" + (f" ({part / whole:.1%})" if whole else ""))
        for reason, ids in sorted((reasons or {}).items(), key=lambda item: -len(item[1])):
            table.add_row(f"  {reason}", f"{len(ids):,}")

    if coverage := report["coverage"]:
        share("Schemas compiled", coverage["compiled"], coverage["schemas"], coverage["refused"])
        valid = coverage["valid_accepted"], coverage["valid_instances"], coverage["valid_rejected"]
        share("Valid instances accepted", *valid)
        invalid = len(coverage["invalid_accepted"]), coverage["invalid_instances"]
        share("Invalid instances accepted", *invalid)
    if replies := report["replies"]:
        share("Replies finished", replies["finished"], replies["replies"], replies["unfinished"])
        for verdict in ("invalid", "unjudged"):
            faults = {f"{name}: {reason}": [name] for name, reason in replies[verdict].items()}
            share(f"Finished replies that are {verdict}", len(faults), replies["finished"], faults)
    for name, tools in (report.get("tools") or {}).items():
        total, instances = tools["schemas"], tools["valid_instances"]
        kinds = {"with a warning": tools["relaxed"], "with any arguments": tools["unconstrained"]}
        share(f"{name}: tools accepted", total - len(tools["refused"]), total, kinds)
        accepted = instances - sum(map(len, tools["valid_rejected"].values()))
        share(f"{name}: valid calls accepted", accepted, instances, tools["valid_rejected"])
        share(f"{name}: strict tools accepted", total - len(tools["strict_refused"]), total)
        share(f"{name}: invalid strict calls", len(tools["invalid_calls"]), tools["walks_finished"])
    if speed := report["speed"]:
        for name, totals in speed["sides"].items():
            title = name.replace("_", " ").capitalize()
            table.add_row(f"{title}: tokens a second", f"{totals['tokens_per_s'] or 0:,.1f}")
            share("  finished and valid", totals["valid"], speed["replies"])
        table.add_row("Fast forward over one pass each", f"{speed['ratio']:.2f}")
        table.add_row("Tokens a pass", f"{speed['tokens_per_pass']:.2f}")
        table.add_row("Tokens forced", f"{speed['forced_share']:.1%}")
        table.add_row("Time on masks outside a pass", f"{speed['unhidden_mask_share']:.2%}")
    if report["peer"]:
        yield f"Peer: {report['peer']}"
    yield table
