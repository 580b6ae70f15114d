"""Chat templates for Gemma's and gpt-oss's files that have none, as Ollama's may not."""

from collections.abc import Mapping
from typing import Any

# Gemma 3 has no system turn, so a system message opens the first of the user's.
GEMMA3 = r"""
{{- bos_token }}
{%- set system = messages[:1] | selectattr('role', 'eq', 'system') | list %}
{%- for message in messages[system | length :] %}
    {%- if message.role != loop.cycle('user', 'assistant') %}
        {{- raise_exception('Roles must alternate between user and assistant.') }}
    {%- endif %}
    {{- '<start_of_turn>' + loop.cycle('user', 'model') + '\n' }}
    {{- system[0].content + '\n\n' if system and loop.first else '' }}
    {{- message.content | trim + '<end_of_turn>\n' }}
{%- endfor %}
{{- '<start_of_turn>model\n' if add_generation_prompt else '' }}"""

_GEMMA4 = r"""
{%- macro value(item) %}
  {%- if item is string %}<|"|>{{ item }}<|"|>
  {%- elif item is mapping %}{{ '{' }}
    {%- for key, inner in item | dictsort %}{{ ',' if not loop.first }}{{ key }}:{{ value(inner) }}
    {%- endfor %}}
  {%- elif item is sequence %}[
    {%- for inner in item %}{{ ',' if not loop.first }}{{ value(inner) }}{% endfor %}]
  {%- else %}{{ item | tojson }}
  {%- endif %}
{%- endmacro %}
{%- macro schema(given) %}{{ '{' }}
  {%- for key in ('description', 'enum', 'items', 'nullable', 'properties', 'required', 'type')
      if given is mapping and given.get(key) %}
    {{- ',' if not loop.first }}{{ key }}:
    {%- if key == 'items' %}{{ schema(given[key]) }}
    {%- elif key == 'properties' and given[key] is mapping %}{{ '{' }}
      {%- for name, inner in given[key] | dictsort %}
        {{- ',' if not loop.first }}{{ name }}:{{ schema(inner) }}
      {%- endfor %}}
    {%- elif key == 'type' %}
      {{- value(given[key] | upper if given[key] is string else given[key] | map('upper') | list) }}
    {%- else %}{{ value(given[key]) }}
    {%- endif %}
  {%- endfor %}}
{%- endmacro %}
{%- set system = messages[:1] | selectattr('role', 'in', ('system', 'developer')) | list %}
{%- set state = namespace(last_question=0, in_turn=false, role=none) %}
{%- for message in messages %}
  {%- set state.last_question = loop.index if message.role == 'user' else state.last_question %}
{%- endfor %}
{{- bos_token }}
{%- if system or tools or enable_thinking %}
  {{- '<|turn>system\n' + ('<|think|>\n' if enable_thinking else '') }}
  {{- system[0].content | trim if system }}
  {%- for tool in tools or [] %}<|tool>declaration:{{ tool.function.name + '{description:' }}
    {{- value(tool.function.description | default('')) }}
    {{- ',parameters:' + schema(tool.function.parameters) if tool.function.parameters }}}<tool|>
  {%- endfor %}{{ '<turn|>\n' }}
{%- endif %}
{%- for message in messages %}
  {%- if message.role == 'assistant' %}
    {{- '<|turn>model\n' if not state.in_turn }}
    {%- if message.reasoning and loop.index > state.last_question %}
      {{- '<|channel>thought\n' + message.reasoning + '\n<channel|>' }}
    {%- endif %}
    {{- message.content | trim }}
    {%- for call in message.tool_calls or [] -%}
      <|tool_call>call:{{ call.function.name + value(call.function.arguments) }}<tool_call|>
    {%- endfor %}
    {%- set state.in_turn = true %}
  {%- elif message.role == 'tool' %}
    {%- if not state.in_turn %}{{ raise_exception('A result must follow its call.') }}{% endif -%}
    <|tool_response>response:{{ message.name ~ value({'value': message.content}) }}<tool_response|>
  {%- elif not (loop.first and system) %}
    {{- '<turn|>\n' if state.in_turn }}
    {{- '<|turn>' + message.role + '\n' + message.content | trim + '<turn|>\n' }}
    {%- set state.in_turn = false %}
  {%- endif %}
{%- endfor %}
{%- if messages[-1].role == 'tool' %}
  {{- '<|channel>thought\n' if add_generation_prompt and enable_thinking }}
{%- else %}
  {{- '<turn|>\n' if state.in_turn }}
  {%- if add_generation_prompt %}
    {{- '<|turn>model\n' + ('' if enable_thinking else no_thought) }}
  {%- endif %}
{%- endif %}"""

_GPT_OSS = r"""
{%- macro type_of(given, indent) %}
  {%- set options = given.oneOf or given.anyOf %}
  {%- if options %}
    {%- for option in options %}{{ ' | ' if not loop.first }}{{ type_of(option, indent) }}
    {%- endfor %}
  {%- elif given.enum %}{{ given.enum | map('tojson') | join(' | ') }}
  {%- elif given.type == 'array' %}{{ type_of(given.get('items', {}), indent) }}[]
  {%- elif given.properties is mapping %}{{ '{\n' }}
    {%- for name, inner in given.properties.items() %}
      {{- indent ~ '// ' ~ inner.description ~ '\n' if inner.description }}
      {{- indent ~ name ~ ('' if name in (given.required or []) else '?') }}: {# #}
      {{- type_of(inner, indent + '    ') }}{{ ' | null' if inner.nullable }},
      {%- if inner.default is defined %} // default: {# #}
        {{- inner.default if inner.enum else inner.default | tojson }}
      {%- endif %}{{ '\n' }}
    {%- endfor %}{{ indent }}}
  {%- else %}
    {%- set names = [given.type] if given.type is string else given.type or ['any'] %}
    {{- names | join(' | ') | replace('integer', 'number') }}
  {%- endif %}
{%- endmacro %}
{%- set system = messages[:1] | selectattr('role', 'in', ('system', 'developer')) | list %}
{%- set state = namespace(last_answer=0) %}
{%- for message in messages %}
  {%- if message.role == 'assistant' and not message.tool_calls %}
    {%- set state.last_answer = loop.index %}
  {%- endif %}
{%- endfor -%}
<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.
Knowledge cutoff: 2024-06
Current date: {{ strftime_now('%Y-%m-%d') }}

Reasoning: {{ reasoning_effort | default('medium') }}

# Valid channels: analysis, commentary, final. Channel must be included for every message.
{{- "\nCalls to these tools must go to the commentary channel: 'functions'." if tools }}<|end|>
{%- if system or tools %}<|start|>developer<|message|>
  {{- '# Instructions\n\n' + system[0].content + ('\n\n' if tools else '') if system }}
  {%- if tools %}{{ '# Tools\n\n## functions\n\nnamespace functions {\n\n' }}
    {%- for function in tools | map(attribute='function') %}
      {%- for line in (function.description or '').splitlines() %}// {{ line + '\n' }}{% endfor -%}
      type {{ function.name }} = (
      {{- '_: ' + type_of(function.parameters, '') if function.parameters }}) => any;{{ '\n\n' }}
    {%- endfor %}} // namespace functions
  {%- endif %}<|end|>
{%- endif %}
{%- for message in messages %}
  {%- if message.tool_calls %}
    {%- if message.thinking and loop.index > state.last_answer -%}
      <|start|>assistant<|channel|>analysis<|message|>{{ message.thinking }}<|end|>
    {%- endif -%}
    <|start|>assistant to=functions.{{ message.tool_calls[0].function.name -}}
    <|channel|>commentary json<|message|>
    {{- message.tool_calls[0].function.arguments | tojson }}<|call|>
  {%- elif message.role == 'assistant' -%}
    <|start|>assistant<|channel|>final<|message|>{{ message.content }}
    {{- '<|return|>' if loop.last and not add_generation_prompt else '<|end|>' }}
  {%- elif message.role == 'tool' -%}
    <|start|>functions.{{ message.name + ' to=assistant' -}}
    <|channel|>commentary<|message|>{{ message.content }}<|end|>
  {%- elif message.role == 'user' %}<|start|>user<|message|>{{ message.content }}<|end|>
  {%- endif %}
{%- endfor %}
{{- '<|start|>assistant' if add_generation_prompt }}"""


def default_template(metadata: Mapping[str, Any]) -> str | None:
    architecture = metadata.get("general.architecture")
    if architecture != "gemma4":
        return _GPT_OSS if architecture == "gpt-oss" else None
    # With thinking off, the sizes above E2B and E4B expect an empty thought.
    small = metadata.get("gemma4.embedding_length_per_layer_input")
    no_thought = "" if small else r"<|channel>thought\n<channel|>"
    return f"{{%- set no_thought = '{no_thought}' %}}{_GEMMA4}"
