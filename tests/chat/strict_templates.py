"""Small templates, each with the rules of a published family."""

_REFUSE = "{{ raise_exception('refused') }}"
_OPEN = "{% if add_generation_prompt %}<assistant>{% endif %}"
_TOOLS = "{% if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}"
_HERMES_CALLS = (
    "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}"
)
_TURN = "<{{ m.role }}>{{ m.content }}" + _HERMES_CALLS + "</>"
_SPLIT_SYSTEM = (
    "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% set rest = messages[1:] if messages[0].role == 'system' else messages %}"
)


def _refuse_if(condition):
    return "{% if " + condition + " %}" + _REFUSE + "{% endif %}"


def _each(body, among="messages"):
    return "{% for m in " + among + " %}" + body + "{% endfor %}"


_UNKNOWN_ROLE = _refuse_if("m.role not in ('system', 'user', 'assistant', 'tool')")
_ALTERNATE = _refuse_if("(m.role == 'user') != (loop.index0 % 2 == 0)")

# Prints whatever it is given, as ChatML templates do.
LENIENT = _TOOLS + _each(_TURN) + _OPEN

STRICT = {
    # As Qwen3.5: one system turn, at the start, and a user's turn somewhere.
    "one system": _refuse_if("'user' not in messages | map(attribute='role')")
    + _TOOLS
    + _each(_UNKNOWN_ROLE + _refuse_if("m.role == 'system' and not loop.first") + _TURN)
    + _OPEN,
    # As Gemma 3: the system text opens the first turn, and the rest alternate. No tools.
    "alternating": _SPLIT_SYSTEM
    + _each(
        _ALTERNATE + "<{{ m.role }}>{{ system ~ ' ' if loop.first and system }}{{ m.content }}</>",
        "rest",
    )
    + _OPEN,
    # As Gemma 2.
    "no system": _each(
        _refuse_if("m.role not in ('user', 'assistant')")
        + _ALTERNATE
        + "<{{ m.role }}>{{ m.content }}</>"
    )
    + _OPEN,
    # As Mistral Small 3.2: turns alternate but for calls and results, ids have nine characters,
    # and text beside calls is dropped.
    "counting": _SPLIT_SYSTEM
    + "{% set ns = namespace(n=0) %}<system>{{ system }}</>"
    + _TOOLS
    + _each(
        _UNKNOWN_ROLE
        + "{% if m.tool_calls %}{% for c in m.tool_calls %}"
        + _refuse_if("c.id | length != 9")
        + "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}"
        + "</>{% elif m.role == 'tool' %}"
        + _refuse_if("m.tool_call_id | length != 9")
        + "<tool>{{ m.content }}</>{% else %}"
        + _refuse_if("(m.role == 'user') != (ns.n % 2 == 0)")
        + "{% set ns.n = ns.n + 1 %}<{{ m.role }}>{{ m.content }}</>{% endif %}",
        "rest",
    )
    + _OPEN,
    # As Mistral Medium 3.5: a table of which role may follow which, and no empty reply.
    "ordered": "{% set after = {'': ['system', 'user'], 'system': ['system', 'user', 'assistant'],"
    " 'user': ['system', 'user', 'assistant'], 'assistant': ['user', 'assistant', 'tool'],"
    " 'tool': ['user', 'assistant', 'tool']} %}"
    + _TOOLS
    + _each(
        _refuse_if("m.role not in after['' if loop.first else loop.previtem.role]")
        + _refuse_if("not m.content and not m.tool_calls")
        + _TURN
    )
    + _OPEN,
    # As Llama 3.1, one call a turn; and as hosted APIs, each call has its result at once.
    "one call": _TOOLS
    + _each(
        _refuse_if("m.tool_calls and m.tool_calls | length > 1")
        + _refuse_if("m.tool_calls and (loop.last or loop.nextitem.role != 'tool')")
        + _refuse_if("m.role == 'tool' and (loop.first or not loop.previtem.tool_calls)")
        + _TURN
    )
    + _OPEN,
    # As GLM-4-0414 and DeepSeek: system messages move to the top, and unknown roles vanish.
    "silent": _TOOLS
    + _each("<system>{{ m.content }}</>", "messages if m.role == 'system'")
    + _each(
        "<{{ m.role }}>{{ m.metadata ~ '\\n' if m.metadata }}{{ m.content }}</>",
        "messages if m.role in ('user', 'assistant', 'observation')",
    )
    + _OPEN,
}
