"""Each schema as a tool's parameters, in each kind of call format. Only grammars run, no passes."""

import json
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from skipstone.bench.schemas.cases import SchemaCase
from skipstone.chat.formats import CALL_FORMATS
from skipstone.chat.formats.base import Call, CallFormat
from skipstone.chat.formats.tagged_calls import TaggedFormat
from skipstone.chat.parser import ReplyFormat, ReplyParser
from skipstone.chat.tools import resolve_tools
from skipstone.errors import RequestError
from skipstone.frontend.constraints.tools import tool_constraint
from skipstone.grammar.source import grammar_source
from skipstone.loaded import LoadedModel
from skipstone.types import Constraint

FORMATS = ("hermes", "qwen3_xml", "gemma4")
_NAME = "tool"
_WALKS = 4  # For each strict tool.
_MAX_STEPS = 600


def check_tools(model: LoadedModel, cases: Iterable[SchemaCase], name: str) -> dict[str, Any]:
    """Counts for one call format. Lists hold the ids of cases."""
    call_format = CALL_FORMATS[name]
    counts = dict.fromkeys(("schemas", "valid_instances", "walks", "walks_finished"), 0)
    found: dict[str, list[str]] = {
        key: []
        for key in ("refused", "relaxed", "unconstrained", "strict_refused", "invalid_calls")
    }
    rejected: dict[str, list[str]] = defaultdict(list)
    for case in cases:
        counts["schemas"] += 1
        try:
            constraint, warnings, reply_format = _as_tool(model, case, call_format, strict=False)
        except RequestError:
            found["refused"].append(case.id)
            continue
        for warning in warnings:
            found["unconstrained" if "any arguments" in warning else "relaxed"].append(case.id)
        read = model.compiler.reader(constraint, (call_format.opening, *call_format.markers))
        for is_valid, text in case.instances:
            if is_valid and isinstance(arguments := json.loads(text), dict):
                counts["valid_instances"] += 1
                written = call_format.write(Call(_NAME, arguments))
                if read(written) is not None:
                    rejected[_rejection_reason(case, arguments)].append(case.id)
                elif _parse(reply_format, written) != [Call(_NAME, arguments)]:
                    rejected["bare text that reads as another type"].append(case.id)
        try:
            constraint, _, reply_format = _as_tool(model, case, call_format, strict=True)
        except RequestError:
            found["strict_refused"].append(case.id)
            continue
        for seed in range(_WALKS):
            counts["walks"] += 1
            if (walked := random_call(model, constraint, call_format, seed)) is None:
                continue
            counts["walks_finished"] += 1
            calls = _parse(reply_format, walked)
            if len(calls) != 1 or case.validate(json.dumps(calls[0].arguments))[0] == "invalid":
                found["invalid_calls"].append(case.id)
    return {**counts, **found, "valid_rejected": dict(rejected)}


def _as_tool(
    model: LoadedModel, case: SchemaCase, call_format: CallFormat, *, strict: bool
) -> tuple[Constraint, Sequence[str], ReplyFormat]:
    # Empty `parameters` mean no arguments, where an empty schema means any.
    parameters = (
        case.schema if isinstance(case.schema, dict) and case.schema else {"type": "object"}
    )
    function = {"name": _NAME, "parameters": parameters, "strict": strict}
    tool_set = resolve_tools([{"type": "function", "function": function}], "required")
    reply_format = ReplyFormat(
        call_format=call_format, schemas=tool_set.schemas, tool_set=tool_set, one_call=True
    )
    constraint, warnings, schemas = tool_constraint(model, reply_format)
    return constraint, warnings, reply_format._replace(schemas=schemas)


def _parse(reply_format: ReplyFormat, text: str) -> list[Call]:
    return [part for part in ReplyParser(reply_format).push(text, "stop") if isinstance(part, Call)]


def _rejection_reason(case: SchemaCase, arguments: dict[str, Any]) -> str:
    listed = case.schema.get("properties") if isinstance(case.schema, dict) else None
    if isinstance(listed, dict) and arguments.keys() - listed.keys():
        return "an argument that the tool does not list"
    return "another reason, such as a broken format or 1.0 for an integer"


def random_call(
    model: LoadedModel, constraint: Constraint, call_format: CallFormat, seed: int
) -> str | None:
    """A text that the grammar allows, or None if the walk does not finish.

    Tokens drawn evenly would seldom close anything, so half the steps try a piece of syntax.
    """
    rng, tokenizer = random.Random(seed), model.tokenizer
    texts = ['"', "}", "]", ",", "1", "true", "null", *call_format.markers]
    if isinstance(call_format, TaggedFormat):
        opening, closing = call_format.tags("a")
        texts += [closing + opening, closing + call_format.closing]
    pieces = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
    grammar = model.compiler.compile(grammar_source(constraint))
    parser = grammar.start()
    tokens, pending = list(parser.open().forced), list[int]()
    for _ in range(_MAX_STEPS):
        if parser.done:
            return b"".join(map(tokenizer.token_bytes, tokens)).decode()
        if not pending and rng.random() < 0.5:
            pending = list(rng.choice([p for p in pieces if parser.allows(p[0])] or [[]]))
        if pending and parser.allows(pending[0]):
            token = pending.pop(0)
        else:
            allowed = np.flatnonzero(np.unpackbits(parser.mask().view(np.uint8), bitorder="little"))
            token, pending = int(allowed[rng.randrange(len(allowed))]), []
        tokens += [token, *parser.advance(token).forced]
    return None
