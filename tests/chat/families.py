"""Small stand-ins for gpt-oss's and Gemma 4's templates and tokens, with the real ones' habits."""

import tokenizers
from tokenizers import decoders, models

from skipstone.chat.prompt import PromptBuilder
from skipstone.chat.template import ChatTemplate
from skipstone.text.tokenizer import Tokenizer
from tests.server.harness import submitted_to

HARMONY_TOKENS = [
    f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "call", "return")
]
HARMONY = """\
<|start|>system<|message|>Date: {{ strftime_now('%Y-%m-%d') }}
Reasoning: {{ reasoning_effort | default('medium') }}<|end|>
{%- set opens = messages[0].role in ('system', 'developer') %}
{%- if opens or tools %}<|start|>developer<|message|>{{ messages[0].content if opens }}
{%- for t in tools or [] %}{{ '// ' + t.function.description }} type {{ t.function.name }}
{%- for p in ((t.function.parameters or {}).properties or {}).values() if p.enum and p.default %}
{{- ' default: ' + p.default }}{% endfor %}{% endfor %}<|end|>{% endif %}
{%- for m in messages %}
{%- if m.tool_calls %}
  {%- if m.content and m.thinking %}{{ raise_exception('Not both.') }}{% endif %}
  {%- set later = messages[loop.index:] | selectattr('role', 'eq', 'assistant') %}
  {%- if (m.content or m.thinking) and not later | rejectattr('tool_calls') | list -%}
    <|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>
  {%- endif -%}
  <|start|>assistant to=functions.{{ m.tool_calls[0].function.name -}}
  <|channel|>commentary json<|message|>{{ m.tool_calls[0].function.arguments | tojson }}<|call|>
{%- elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}
  {{- '<|return|>' if loop.last and not add_generation_prompt else '<|end|>' }}
{%- elif m.role == 'tool' -%}
  <|start|>functions.{{ m.name }} to=assistant<|channel|>commentary<|message|>{{ m.content }}<|end|>
{%- elif m.role == 'user' %}<|start|>user<|message|>{{ m.content }}<|end|>
{%- endif %}{% endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""

GEMMA_TOKENS = [
    *(f"<|{name}>" for name in ("turn", "channel", "tool_call", "tool_response")),
    *(f"<{name}|>" for name in ("turn", "channel", "tool_call", "tool_response")),
    *('<|"|>', "<|think|>"),
]
GEMMA = """\
{%- if enable_thinking or tools %}<|turn>system
{{ '<|think|>' if enable_thinking }}{{ tools | tojson if tools }}<turn|>
{% endif %}
{%- set state = namespace(waits=false, role='') %}
{%- for m in messages if m.role != 'tool' %}
  {%- if not (m.role == state.role == 'assistant') -%}
    <|turn>{{ 'model' if m.role == 'assistant' else m.role }}{{ '\n' }}
  {%- endif %}
  {%- if m.tool_calls and m.reasoning %}<|channel>thought{{ '\n' + m.reasoning }}<channel|>
  {%- endif %}
  {%- for c in m.tool_calls or [] %}<|tool_call>call:{{ c.function.name }}{{ '{' }}
    {%- for key, value in c.function.arguments.items() %}{{ key }}:<|"|>{{ value }}<|"|>
    {%- endfor %}}<tool_call|>
  {%- endfor %}
  {%- for c in m.tool_calls or [] %}{% for r in messages if r.tool_call_id == c.id -%}
    <|tool_response>{{ r.content }}<tool_response|>
  {%- endfor %}{% endfor %}
  {{- m.content }}{{ '<turn|>\n' if m.content or not m.tool_calls }}
  {%- set state.waits, state.role = m.tool_calls, m.role %}
{%- endfor %}
{%- if add_generation_prompt and not state.waits %}<|turn>model
{{ '' if enable_thinking else '<|channel>thought\n<channel|>' }}{% endif %}"""


def tokenizer_with(markers, *, special=True):
    """A token for each byte and each marker. The only end that it names is none of the markers."""
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)}
    core = tokenizers.Tokenizer(models.BPE(vocab, [], byte_fallback=True))
    core.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    core.add_special_tokens(["<eos>"])
    (core.add_special_tokens if special else core.add_tokens)(list(markers))
    return Tokenizer(core, {"eos_token": "<eos>"})


def builder(source, tokenizer):
    return PromptBuilder(ChatTemplate({"default": source}, {}), tokenizer)


def text_of(chat, messages, **fields):
    return chat._tokenizer.decode(chat.prompt(messages, **fields).token_ids)


def serve_family(serve_fake, template, markers, *, special=True):
    """A server whose model writes the first of `server.replies` that fits what it has written.

    If none does, as when a grammar has overruled it, it writes at random.
    """
    tokenizer = tokenizer_with(markers, special=special)

    def script(history):
        written = tokenizer.decode(list(history)[len(server.submitted[-1].prompt) :])
        fitting = (each for each in server.replies if each.startswith(written) and each != written)
        rest = next(fitting, written).removeprefix(written)
        return tokenizer.encode(rest)[0] if rest else None

    server = serve_fake(template=template, tokenizer=tokenizer, script=script, max_model_len=4096)
    server.submitted, server.replies = submitted_to(server.model), []
    server.last_prompt = lambda: tokenizer.decode(server.submitted[-1].prompt)
    return server
