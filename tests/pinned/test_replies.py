"""What the server puts on the wire, against a recording: status, type, body and frames, in order.

To record new cases, run this file with `PIN_MISSING=1`. That never changes a recorded case: to
change one on purpose, delete it from `replies.json` first, and review the difference.

Ids, times and memory become placeholders. Other floats may be off by `TOLERANCE`, as NumPy's
`exp` and `log` differ between processors in their last bits.
"""

import json
import os
import re
import shutil
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest

from skipstone.server.pool.catalog import Catalog
from skipstone.server.settings import ServerSettings
from tests.batch.jobs import rows_of, write_lines
from tests.server.fakes import fake_model, with_specials
from tests.server.harness import CHAT, COMPLETIONS, serving, strict_json, user

RECORDING = Path(__file__).with_name("replies.json")
STORED_MODEL = Path(__file__).parents[1] / "samples/files/model"
RESPONSES, RENDER = "/v1/responses", "/v1/chat/completions/render"
TOLERANCE = 2e-4

# The requests.

# It shows all that a route hands it, so a prompt's length tells if any of that goes missing.
TEMPLATE = (
    "{% for t in tools or () %}[{{ t.function.name }}]{% endfor %}"
    "{% for d in documents or () %}({{ d.text }}){% endfor %}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.reasoning_content }}{{ m.content or '' }}"
    "{% for c in m.tool_calls or () %}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
    "\n</tool_call>{% endfor %}|{% endfor %}{{ mood }}{{ reasoning_effort }}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
MODELS = {
    "plain": {"template": TEMPLATE},
    "thinker": {"template": TEMPLATE + "{% if enable_thinking is not false %}<think>{% endif %}"},
    "coder": {"template": None, "specials": ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")},
}


def having(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def nested(*functions):
    return [{"type": "function", "function": function} for function in functions]


def flat(*functions):
    return [{"type": "function", **function} for function in functions]


FLAG = having(ok={"type": "boolean"})
TIME, TIDE = {"name": "time"}, {"name": "tide", "parameters": having(port={"type": "string"})}
PICK = {"name": "pick", "parameters": having(ids={"type": "array", "uniqueItems": True})}
TOOLS = nested(TIME, TIDE)
ONE_CALL = call("tide", port="Hull")
TWO_CALLS = f"{call('time')}\n{ONE_CALL}"
THOUGHT = "Hm.</think>Ok"
TAG = {"structures": [{"begin": "<f>", "schema": FLAG, "end": "</f>"}], "triggers": ["<f"]}
NEW_TAG = {"type": "tag", "begin": "<", "content": {"type": "regex", "pattern": r"\d"}, "end": ">"}
OPEN_TURN = [*user("Hi"), {"role": "assistant", "content": "We"}]
PAST_CALL = {"id": "c1", "type": "function", "function": {"name": "time", "arguments": "{}"}}
HISTORY = [
    {"role": "system", "content": "Be brief"},
    *user([{"type": "text", "text": "When?"}]),
    {"role": "assistant", "content": None, "tool_calls": [PAST_CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "Noon"},
]
ITEMS = [
    {"role": "developer", "content": "Be brief"},
    {"role": "user", "content": [{"type": "input_text", "text": "When?"}]},
    {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
    {"type": "function_call", "call_id": "c1", "name": "time", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c1", "output": "Noon"},
]
USAGE = {"stream_options": {"include_usage": True}}
IDS = {"return_token_ids": True}
# With no script, the reply comes from the fake logits, so it depends on the prompt and the rule.
FREE = {"says": None, "max_tokens": 3, "allowed_token_ids": list(b"abcdefgh")}
DRAWN = FREE | {"temperature": 1, "seed": 7}
BEAMS = {"says": None, "max_tokens": 2, "use_beam_search": True, **IDS}


class Ask(NamedTuple):
    path: str
    body: dict | bytes | None = None  # With none, it is a GET.
    says: str | None = "Ok"  # What the model would like to reply.
    on: str = "plain"
    headers: dict | None = None


def asking(path, **usual):
    def ask(*, says="Ok", on="plain", headers=None, **fields):
        return Ask(path, usual | fields, says, on, headers)

    return ask


complete = asking(COMPLETIONS, prompt="Hi", temperature=0)
chat = asking(CHAT, messages=user("Hi"), temperature=0)
respond = asking(RESPONSES, input="Hi", temperature=0)
render = asking(RENDER, messages=user("Hi"))
tokenize, detokenize, load = asking("/tokenize"), asking("/detokenize"), asking("/load_model")

# Each is sent both whole and streamed.
GENERATING = {
    "completions/text": complete(),
    "completions/usage": complete(**USAGE),
    "completions/request id": complete(headers={"x-request-id": "mine"}),
    "completions/default limit": complete(says="abcdefghijklmnopqr"),
    "completions/wide characters": complete(says="é\u2028", logprobs=0),
    "completions/token ids": complete(prompt=[72, 105], **IDS),
    "completions/prompts": complete(prompt=["Hi", [89, 111]], n=2, **DRAWN, **USAGE),
    "completions/n": complete(n=2, **DRAWN),
    "completions/best_of": complete(n=2, best_of=4, **DRAWN),
    "completions/best_of many": complete(n=2, best_of=16, **DRAWN),
    "completions/sampling": complete(
        **DRAWN | {"max_tokens": 6},
        top_k=3,
        logit_bias={"97": 2},
        presence_penalty=1,
        frequency_penalty=0.5,
        repetition_penalty=1.2,
        bad_words=["b"],
    ),
    "completions/echo": complete(echo=True),
    "completions/echo logprobs": complete(echo=True, logprobs=1),
    "completions/score only": complete(prompt=[72, 105], echo=True, logprobs=1, max_tokens=0),
    "completions/suffix": complete(suffix="!"),
    "completions/infill": complete(suffix="!", on="coder", **IDS),
    "completions/logprobs": complete(logprobs=2),
    "completions/prompt_logprobs": complete(prompt_logprobs=1),
    "completions/stop": complete(says="a.!b", stop=[".!"]),
    "completions/stop kept": complete(says="a.b", stop=".", include_stop_str_in_output=True),
    "completions/stop token": complete(stop_token_ids=[107], **IDS),
    "completions/min_tokens": complete(min_tokens=3, max_tokens=3, **IDS),
    "completions/ignore_eos": complete(ignore_eos=True, skip_special_tokens=False, max_tokens=4),
    "completions/beams": complete(n=2, best_of=3, length_penalty=0.5, **BEAMS),
    "completions/cut left": complete(prompt="abcd", truncate_prompt_tokens=2, echo=True, **IDS),
    "completions/cut right": complete(
        prompt="abcd", truncate_prompt_tokens=2, truncation_side="right", **IDS
    ),
    "completions/cut to fit": complete(prompt="a" * 2000, truncate_prompt_tokens=-1, max_tokens=4),
    "completions/generation_config": complete(
        generation_config='{"max_new_tokens": 1, "do_sample": false}'
    ),
    "completions/generation_config end": complete(generation_config={"eos_token_id": 107}),
    "completions/generation_config beams": complete(
        says=None, generation_config={"num_beams": 2, "max_new_tokens": 2}, **IDS
    ),
    "completions/trace": complete(trace=1),
    "completions/regex": complete(guided_regex="x[Ok]z", trace=0),
    "completions/capture": complete(guided_grammar='start: w\nw[capture="w"]: /O[a-z]/'),
    "chat/plain": chat(),
    "chat/usage": chat(**USAGE),
    "chat/harmless fields": chat(user="u", store=True, unheard_of=1, stop=None, model="fake"),
    "chat/image": chat(messages=user([{"type": "image_url", "image_url": {"url": "x"}}])),
    "chat/n": chat(n=2, **DRAWN, **IDS, **USAGE),
    "chat/best_of": chat(best_of=3, **DRAWN),
    "chat/beams": chat(n=2, **BEAMS),
    "chat/limit": chat(max_tokens=5, max_completion_tokens=1),
    "chat/stop": chat(says="a.b", stop="."),
    "chat/logprobs": chat(logprobs=True, top_logprobs=2),
    "chat/prompt_logprobs": chat(prompt_logprobs=0, **IDS),
    "chat/trace": chat(trace=1),
    "chat/continued": chat(messages=OPEN_TURN, continue_final_message=True, **IDS),
    "chat/echo": chat(messages=OPEN_TURN, continue_final_message=True, echo=True),
    "chat/documents": chat(documents=[{"title": "T", "text": "D"}], **IDS),
    "chat/template variables": chat(chat_template_kwargs={"mood": "m"}, **IDS),
    "chat/cut": chat(truncate_prompt_tokens=3, **IDS),
    "chat/history": chat(messages=HISTORY, tools=TOOLS, **IDS),
    "chat/reasoning": chat(on="thinker", says=THOUGHT),
    "chat/reasoning logprobs": chat(on="thinker", says="H</think>O", logprobs=True),
    "chat/reasoning cut": chat(on="thinker", says=THOUGHT, max_tokens=2),
    "chat/reasoning hidden": chat(on="thinker", says=THOUGHT, include_reasoning=False),
    "chat/reasoning off": chat(on="thinker", enable_thinking=False),
    "chat/reasoning effort": chat(on="thinker", reasoning_effort="none", **IDS),
    "chat/reasoning budget": chat(on="thinker", says="Hm" + "k" * 14, thinking_token_budget=2),
    "chat/reasoning then call": chat(on="thinker", says=f"H</think>{ONE_CALL}", tools=TOOLS),
    "chat/reasoning then form": chat(on="thinker", says=THOUGHT, guided_choice=["Ok", "No"]),
    "chat/tools unused": chat(tools=TOOLS),
    "chat/tools auto": chat(tools=TOOLS, says=f"So{ONE_CALL}"),
    "chat/tools required": chat(tools=TOOLS, says=ONE_CALL, tool_choice="required"),
    "chat/tools named": chat(tools=TOOLS, says=call("tide"), tool_choice=nested(TIME)[0]),
    "chat/tools none": chat(tools=TOOLS, says=ONE_CALL, tool_choice="none", max_tokens=12),
    "chat/tools cut": chat(tools=TOOLS, says=ONE_CALL, max_tokens=30),
    "chat/tools parallel": chat(tools=TOOLS, says=TWO_CALLS),
    "chat/tools one": chat(tools=TOOLS, says=TWO_CALLS, parallel_tool_calls=False),
    "chat/tools n": chat(tools=TOOLS, says=ONE_CALL, n=2),
    "chat/tools warnings": chat(tools=nested(PICK), says=call("pick", ids=[4]), **USAGE),
    "chat/tools or form": chat(tools=TOOLS, says='{"ok": true}', guided_json=FLAG),
    "chat/json_object": chat(says="{}", response_format={"type": "json_object"}),
    "chat/json_schema": chat(
        says='{"no": true}',
        response_format={"type": "json_schema", "json_schema": {"name": "f", "schema": FLAG}},
    ),
    "chat/structured json": chat(
        says='{"ok":true}',
        structured_outputs={
            "json": FLAG,
            "disable_any_whitespace": True,
            "disable_additional_properties": True,
        },
    ),
    "chat/structured regex": chat(structured_outputs={"regex": "[0-9]k"}),
    "chat/structured choice": chat(structured_outputs={"choice": ["yes", "no"]}),
    "chat/structured grammar": chat(structured_outputs={"grammar": 'root ::= "a" | "b"'}),
    "chat/guided_json": chat(
        says='{"ok":true}', guided_json=json.dumps(FLAG), guided_whitespace_pattern=""
    ),
    "chat/guided_regex": chat(guided_regex="abc", fast_forward=False),
    "chat/guided_choice": chat(guided_choice=["Oh", "No"]),
    "chat/guided_grammar": chat(guided_grammar='start: "O" /[0-9]/'),
    "chat/structural_tag": chat(says='a<f>{"no": true}</f>', structural_tag=json.dumps(TAG)),
    "chat/structural_tag format": chat(
        response_format={"type": "structural_tag", "format": NEW_TAG}
    ),
    "responses/text": respond(),
    "responses/settings": respond(
        instructions="Be brief", metadata={"k": "v"}, top_p=0.5, truncation="auto", **USAGE
    ),
    "responses/empty": respond(says=""),
    "responses/incomplete": respond(max_output_tokens=1),
    "responses/logprobs": respond(include=["message.output_text.logprobs"], top_logprobs=1),
    "responses/trace": respond(says="O", trace=0),
    "responses/reasoning": respond(on="thinker", says=THOUGHT, reasoning={"effort": "low"}),
    "responses/reasoning cut": respond(on="thinker", says=THOUGHT, max_output_tokens=2),
    "responses/reasoning hidden": respond(on="thinker", says=THOUGHT, include_reasoning=False),
    "responses/calls": respond(tools=flat(TIME, TIDE), says=f"So{TWO_CALLS}"),
    "responses/call named": respond(
        tools=flat(TIME, TIDE), says=ONE_CALL, tool_choice={"type": "function", "name": "tide"}
    ),
    "responses/call cut": respond(tools=flat(TIDE), says=ONE_CALL, max_output_tokens=30),
    "responses/call warnings": respond(tools=flat(PICK), says=call("pick", ids=[4])),
    "responses/call output": respond(input=ITEMS, tools=flat(TIME), **FREE),
    "responses/format": respond(
        says='{"no": true}', text={"format": {"type": "json_schema", "name": "f", "schema": FLAG}}
    ),
}
OTHERS = {
    "render/plain": render(),
    "render/history": render(messages=HISTORY, tools=TOOLS, documents=[{"text": "D"}]),
    "render/cut": render(truncate_prompt_tokens=3),
    "render/thinking": render(on="thinker", reasoning_effort="low", add_generation_prompt=False),
    "tokenize/text": tokenize(prompt="Hé<|end|>", return_token_strs=True),
    "tokenize/chat": tokenize(messages=user("Hi"), tools=TOOLS, chat_template_kwargs={"mood": "m"}),
    "tokenize/continued": tokenize(messages=OPEN_TURN, continue_final_message=True),
    "detokenize": detokenize(tokens=[72, 195, 169, 256]),
    "tokenizer_info": Ask("/tokenizer_info"),
    "tokenizer_info/no template": Ask("/tokenizer_info?model=fake", on="coder"),
    "models/list": Ask("/v1/models"),
    "models/one": Ask("/v1/models/fake"),
    "load_model/loaded": load(model="fake"),
    "load_model/unknown": load(model="other"),
    "reset": Ask("/reset", {}),
    "health": Ask("/health"),
}
REFUSED = {
    "route": Ask("/v1/moderations", {}),
    "method": Ask(CHAT),
    "host": Ask("/health", headers={"host": "other.example"}),
    "origin": Ask("/health", headers={"origin": "https://other.example"}),
    "not json": Ask(CHAT, b"{"),
    "not an object": Ask(COMPLETIONS, b"[]"),
    "too deep": Ask(CHAT, b'{"messages": ' + b"[" * 101 + b"]" * 101 + b"}"),
    "completions/no prompt": Ask(COMPLETIONS, {}),
    "completions/empty prompt": complete(prompt=""),
    "completions/prompt type": complete(prompt=[1, "a"]),
    "completions/token id": complete(prompt=[999]),
    "completions/overlong": complete(prompt="a" * 2000),
    "completions/overlong ids": complete(prompt=[97] * 2000),
    "completions/model": complete(model="other"),
    "completions/type": complete(max_tokens="many"),
    "completions/temperature": complete(temperature=-1),
    "completions/streamed": complete(top_p=7, stream=True),
    "completions/n": complete(n=0),
    "completions/best_of": complete(n=3, best_of=2),
    "completions/beam width": complete(use_beam_search=True, best_of=9999),
    "completions/logprobs": complete(logprobs=-2, echo=True),
    "completions/logit_bias": complete(logit_bias={"999": 1}),
    "completions/truncation": complete(truncate_prompt_tokens=0),
    "completions/unsupported": complete(prompt_embeds="x"),
    "completions/generation_config": complete(generation_config={"typical_p": 0.5}),
    "completions/generation_config text": complete(generation_config="{"),
    "completions/infill echo": complete(on="coder", suffix="!", echo=True),
    "completions/infill cut": complete(on="coder", suffix="!", truncate_prompt_tokens=2),
    "completions/export": complete(kv_transfer_params={"export_hidden_states": True}),
    "completions/two faults": complete(prompt=[999], top_p=7, guided_choice=[]),
    "chat/no messages": Ask(CHAT, {}),
    "chat/empty messages": chat(messages=[]),
    "chat/role": chat(messages=[{"content": "Hi"}]),
    "chat/overlong": chat(messages=user("a" * 2000)),
    "chat/no template": chat(on="coder"),
    "chat/top_logprobs alone": chat(top_logprobs=1),
    "chat/top_logprobs": chat(logprobs=True, top_logprobs=-2),
    "chat/max_completion_tokens": chat(max_completion_tokens=-3),
    "chat/unsupported": chat(audio={"voice": "a"}),
    "chat/continued and opened": chat(continue_final_message=True, add_generation_prompt=True),
    "chat/budget": chat(on="thinker", thinking_token_budget=-2),
    "chat/tool type": chat(tools=[{"type": "web_search"}]),
    "chat/tool unknown": chat(tools=TOOLS, tool_choice=nested(PICK)[0]),
    "chat/tool missing": chat(tool_choice="required"),
    "chat/tool strict": chat(tools=nested(PICK | {"strict": True})),
    "chat/tools and regex": chat(tools=TOOLS, guided_regex="a"),
    "chat/two forms": chat(guided_regex="a", guided_choice=["b"]),
    "chat/no schema": chat(response_format={"type": "json_schema"}),
    "chat/form type": chat(response_format={"type": "yaml"}),
    "chat/form key": chat(structured_outputs={"regexp": "a"}),
    "chat/no choices": chat(guided_choice=[]),
    "chat/form and beams": chat(guided_regex="a", use_beam_search=True),
    "chat/structural_tag": chat(structural_tag={"format": {"type": "star"}}),
    "chat/two faults": chat(messages=[], top_logprobs=1, top_p=7),
    "responses/no input": Ask(RESPONSES, {}),
    "responses/previous": respond(previous_response_id="resp-1"),
    "responses/n": respond(n=2),
    "responses/token ids": respond(**IDS),
    "responses/background": respond(background=True),
    "responses/item": respond(input=[{"type": "item_reference"}]),
    "responses/role": respond(instructions="Be brief", input=[{"content": "Hi"}]),
    "responses/overlong": respond(input="a" * 2000),
    "responses/max_output_tokens": respond(max_output_tokens=-3),
    "responses/format": respond(text={"format": {"type": "yaml"}}),
    "render/messages": render(messages=[]),
    "tokenize/neither": tokenize(),
    "tokenize/template": tokenize(prompt="Hi", chat_template="x"),
    "detokenize/token id": detokenize(tokens=[-1]),
    "tokenizer_info/model": Ask("/tokenizer_info?model=other"),
    "models/unknown": Ask("/v1/models/o/other"),
    "load_model/no model": load(),
}


def streamed(ask):
    return ask._replace(body=ask.body | {"stream": True})


CASES = {
    **GENERATING,
    **{f"{name}, streamed": streamed(ask) for name, ask in GENERATING.items()},
    **OTHERS,
    **{f"refused/{name}": ask for name, ask in REFUSED.items()},
}

# Replies as lines that are the same on every run.

VARYING = re.compile(r"created|(created|completed)_at|.*_(s|ms|memory_bytes)")
RANDOM_ID = re.compile(r"([a-z_]+[-_])?([0-9a-f]{16,})(_\d+)?")


def steady(value, ids, key=""):
    """Ids are numbered as they appear, so the recording shows which of them are the same."""
    if isinstance(value, dict):
        return {name: steady(each, ids, name) for name, each in value.items()}
    if isinstance(value, list):
        items = [steady(each, ids, key) for each in value]
        if items and VARYING.fullmatch(key):
            return [f"{len(items)} of {' '.join(sorted(set(items)))}"]
        return items
    if type(value) in (int, float, str) and VARYING.fullmatch(key):
        return f"<{type(value).__name__}>"
    if isinstance(value, str) and key.endswith("id") and (found := RANDOM_ID.fullmatch(value)):
        prefix, digits, suffix = found.groups("")
        return f"{prefix}<hex{len(digits)} #{ids.setdefault(digits, len(ids))}>{suffix}"
    return round(value, 5) if isinstance(value, float) else value


def frames_of(text):
    """A frame is its data, or `[event, data]` if it has a name. Heartbeats depend on timing."""
    *frames, rest = text.split("\n\n")
    assert rest == ""
    for frame in frames:
        if frame != ": keep-alive":
            event, data = re.fullmatch(r"(?:event: (.+)\n)?data: (.+)", frame).groups()
            assert data.splitlines() == [data]
            data = data if data == "[DONE]" else strict_json(data)
            yield [event, data] if event else data


def choice_of(frame):
    return frame["choices"][0]["index"] if frame != "[DONE]" and frame["choices"] else float("inf")


def head_of(response):
    names = ("content-type", "x-request-id", "cache-control", "x-accel-buffering", "allow")
    names += ("retry-after", "www-authenticate")
    headers = {name: response.headers[name] for name in names if name in response.headers}
    return {"status": response.status_code, **headers}


def send(server, ask):
    """The status and headers, and then the body or each frame."""
    method = "GET" if ask.body is None else "POST"
    content = json.dumps(ask.body) if isinstance(ask.body, dict) else ask.body
    headers = {"content-type": "application/json"} | (ask.headers or {})
    response = server.http.request(method, ask.path, content=content, headers=headers)
    if not response.headers["content-type"].startswith("text/event-stream"):
        return steady([head_of(response), strict_json(response.text)], {})
    frames = list(frames_of(response.text))
    prompt = ask.body.get("prompt")
    if isinstance(prompt, list) and not isinstance(prompt[0], int):
        frames.sort(key=choice_of)  # Prompts run apart, so only each choice's own order is fixed.
    return steady([head_of(response), *frames], {})


def snapped(value, recorded):
    """The value, with the recording's floats wherever its own are close to them."""
    if isinstance(value, dict) and isinstance(recorded, dict):
        return {key: snapped(each, recorded.get(key)) for key, each in value.items()}
    if isinstance(value, list) and isinstance(recorded, list):
        return [*map(snapped, value, recorded), *value[len(recorded) :]]
    if isinstance(value, float) and isinstance(recorded, float):
        return recorded if abs(value - recorded) <= TOLERANCE else value
    return value


def as_text(lines):
    """Text, unlike a dict, differs if the keys' order does, or if 1 becomes 1.0 or true."""
    return [json.dumps(line, separators=(",", ":")) for line in lines]


@pytest.fixture(scope="module")
def recorded():
    """`recorded(name, lines)` gives the texts that were found and that were expected."""
    cases = json.loads(RECORDING.read_text())
    count = len(cases)

    def texts(name, lines):
        if os.environ.get("PIN_MISSING") == "1":
            cases.setdefault(name, lines)
        assert name in cases, f"{name!r} has no recording. Add it by running with PIN_MISSING=1."
        return as_text(snapped(lines, cases[name])), as_text(cases[name])

    yield texts
    if len(cases) > count:
        entries = [
            f"{json.dumps(name)}: [\n" + ",\n".join(as_text(cases[name])) + "\n]"
            for name in sorted(cases)
        ]
        RECORDING.write_text("{\n" + ",\n".join(entries) + "\n}\n")


@pytest.fixture(scope="module")
def answer():
    """Sends a request to a shared server. These cache no prefix, so the order does not matter."""

    @cache
    def start(kind):
        model, backend = fake_model(
            template=MODELS[kind]["template"],
            tokenizer=with_specials(*MODELS[kind].get("specials", ())),
            max_model_len=1024,
            prefix_cache=False,
        )
        return stack.enter_context(serving(model)), backend

    def run(ask):
        server, backend = start(ask.on)
        encode = server.model.tokenizer.encode
        backend.sampler.script = None if ask.says is None else encode(f"{ask.says}<|end|>")
        return send(server, ask)

    with ExitStack() as stack:
        run.server = start("plain")[0]
        yield run


@pytest.mark.parametrize("name", CASES)
def test_a_reply(answer, recorded, name):
    lines = answer(CASES[name])
    assert (lines[0]["status"] >= 400) == name.startswith("refused/"), lines
    found, expected = recorded(name, lines)
    assert found == expected


def test_cached_prefixes_and_failures(recorded):
    model, backend = fake_model(script=list(b"O"))
    long = {"messages": user("a" * 70), "max_tokens": 1}
    asks = [chat(**long), chat(**long), chat(**long, cache_salt="s")]
    asks += [complete(prompt="a" * 70, max_tokens=1), respond(input="a" * 70, max_output_tokens=1)]
    poisoned = [complete(prompt="~"), chat(messages=user("~")), respond(input="~")]
    backend.poison = ord("~")
    with serving(model) as server:
        asks += [*poisoned, *map(streamed, poisoned)]
        lines = [line for ask in asks for line in send(server, ask)]
    found, expected = recorded("cached prefixes and failures", lines)
    assert found == expected


def test_an_operator_s_settings(recorded):
    settings = ServerSettings(api_keys=["key"], max_body_bytes=500, max_queue=2, seed=1)
    key = {"headers": {"authorization": "Bearer key"}}
    asks = [chat(), Ask("/health"), complete(prompt="a" * 600, **key), complete(n=3, **key)]
    asks += [complete(temperature=1, model="alias", **FREE, **key)] * 2
    with serving(fake_model()[0], settings, aliases=["alias"]) as server:
        lines = [line for ask in asks for line in send(server, ask)]
    found, expected = recorded("settings", lines)
    assert found == expected


def test_loading_and_unloading(recorded, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    root, commit = tmp_path / "models--o--a", "c" * 40
    shutil.copytree(STORED_MODEL, root / "snapshots" / commit)
    (root / "refs").mkdir()
    (root / "refs/main").write_text(commit)
    catalog = Catalog(allowed=["o/a"], whole_cache=False, loader=lambda *_, **__: fake_model()[0])
    listing, loading = Ask("/v1/models"), load(model="o/a")
    asks = [listing, loading, loading, listing, Ask("/reset", {}), Ask("/v1/models/o/a")]
    with serving(None, catalog=catalog) as server:
        lines = [line for ask in asks for line in send(server, ask)]
    found, expected = recorded("loading and unloading", lines)
    assert found == expected


@pytest.mark.parametrize("path", ["/", "/docs"])
def test_a_page(answer, recorded, path):
    response = answer.server.http.get(path)
    policy = re.sub(r"sha256-[^']+", "<digest>", response.headers["content-security-policy"])
    lines = steady([head_of(response), policy, response.text[:15].lower()], {})
    found, expected = recorded(f"page {path}", lines)
    assert found == expected


def test_the_metrics_names_types_labels_and_buckets(answer, recorded):
    response, lines = answer.server.http.get("/metrics"), []
    for line in response.text.splitlines():
        series = line if line.startswith("#") else line.rpartition(" ")[0]
        if bucket := re.fullmatch(r'(.*\ble=)"([^"]+)"(.*)', series):
            name = f"{bucket[1]}*{bucket[3]}"
            if lines[-1][0] != name:
                lines.append([name])
            lines[-1].append(bucket[2])
        else:
            lines.append(series)
    found, expected = recorded("metrics", [steady(head_of(response), {}), *lines])
    assert found == expected


def test_the_request_schemas(answer, recorded):
    """Fields are sorted, as their order in a schema means nothing."""
    response = answer.server.http.get("/openapi.json")
    document, lines = response.json(), []
    for path, operations in sorted(document["paths"].items()):
        for method, operation in operations.items():
            lines.append([method, path, operation["parameters"], operation.get("requestBody")])
    seen = set()
    while names := set(re.findall(r"#/components/schemas/(\w+)", json.dumps(lines))) - seen:
        seen |= names
        for name in sorted(names):
            schema = document["components"]["schemas"][name]
            fields = sorted(schema.pop("properties").items())
            lines += [[name, schema], *([f"{name}.{key}", each] for key, each in fields)]
    found, expected = recorded("openapi", [steady(head_of(response), {}), *lines])
    assert found == expected


@pytest.mark.parametrize("flags", [(), ("--raw",)], ids=["chat", "raw"])
def test_a_batch_job_s_rows(cli, recorded, tmp_path, monkeypatch, flags):
    few = {"max_tokens": 3, "temperature": 0}
    records = [
        {"id": 7, "prompt": "Hello"},
        {"messages": user("apple pie")},
        {"turns": ["Hello", "and"]},
        {"custom_id": "a", "method": "POST", "url": CHAT, "body": chat(n=2, **few, **IDS).body},
        {"custom_id": "b", "url": COMPLETIONS, "body": complete(echo=True, **few).body},
        {"custom_id": "c", "url": RESPONSES, "body": respond(max_output_tokens=3).body},
        {"body": chat(guided_choice=["yes", "no"], stream=True, model="other").body},
        {"body": chat(top_p=7).body},
        {"method": "POST", "url": "/reset", "body": {}},
        '{"prompt": "cut sh',
    ]
    shutil.copytree(STORED_MODEL, tmp_path / "model")
    monkeypatch.chdir(tmp_path)  # Rows name the model as the command does.
    source, output = write_lines(Path("in.jsonl"), records), Path("out.jsonl")
    flags += ("--quantization", "none", "--speculate", "off", "--threads", 1)
    flags += ("--max-tokens", 3, "--temperature", 0)
    status, _, err = cli("batch", "./model", source, output, *flags)
    assert status == 0, err
    name = "batch/raw" if "--raw" in flags else "batch/chat"
    found, expected = recorded(name, steady(rows_of(output), {}))
    assert found == expected
