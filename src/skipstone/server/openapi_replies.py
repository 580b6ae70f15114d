"""The shapes of replies, for the OpenAPI document. A test holds them to what the routes send."""

from typing import Any, get_args

from skipstone.server.accounting import USAGE_COUNTS, USAGE_FIGURES, USAGE_SERIES
from skipstone.server.http.wire import Json
from skipstone.types import Origin

_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", dict: "object"}


def _schema(shape: Any) -> Json:
    """A shape is a type, a name from `_SHAPES`, `[item]`, `(one, other)`, a set of texts or None.

    Or it is a dict of fields, in which the name of one that may be missing ends with `?`.
    """
    match shape:
        case None:
            return {"type": "null"}
        case str():
            return {"$ref": f"#/components/schemas/{shape}"}
        case list():
            return {"type": "array", "items": _schema(shape[0])}
        case tuple():
            return {"anyOf": [_schema(option) for option in shape]}
        case set():
            return {"enum": sorted(shape)}
        case dict():
            fields = {name.rstrip("?"): _schema(field) for name, field in shape.items()}
            required = [name for name in shape if not name.endswith("?")]
            return {"type": "object", "properties": fields, "required": required}
    return {"type": _TYPES[shape]}


_TRACED = {"token_id": int, "token": str, "bytes": [int], "prob": (float, None)}
_SCORED = {"token": str, "logprob": float, "bytes": [int]}
_GUIDED = {"captures?": ["Capture"], "trace?": ["TokenTrace"]}
_PROMPT = {"prompt_token_ids?": [int], "prompt_logprobs?": [(dict, None)]}
_COSTS = {"mtplx_stats": dict, "token_usage": "TokenUsage"}
_REPLY = {"id": str, "created": int, "model": str, "usage": "Usage", **_COSTS}
_CHOICE = {
    "index": int,
    "finish_reason": {"stop", "length", "tool_calls"},
    "stop_reason": (str, int, None),
    "token_ids?": [int],
    **_GUIDED,
}
_MESSAGE = {
    "role": {"assistant"},
    "content": (str, None),
    "reasoning?": str,
    "reasoning_content?": str,
    "tool_calls?": [{"id": str, "type": {"function"}, "function": {"name": str, "arguments": str}}],
}
_CHAT_SCORES = {"content": [_SCORED | {"top_logprobs": [_SCORED]}]}
_TEXT_SCORES = {
    "tokens": [str],
    "token_logprobs": [(float, None)],
    "top_logprobs": [(dict, None)],
    "text_offset": [int],
}
_SHAPES: Json = {
    "Failure": {
        "error": {"message": str, "type": str, "param": (str, None), "code": (str, None)},
        "detail": str,
    },
    "Capture": {"name": str, "text": str, "logprob": (float, None), "append": bool},
    "TokenTrace": {
        **_TRACED,
        "origin": set(get_args(Origin)),
        "latency_ms": float,
        "top": [_TRACED | {"masked": bool}],
    },
    "TokenUsage": {
        **dict.fromkeys(USAGE_COUNTS, int),
        **dict.fromkeys(USAGE_FIGURES, float),
        **{name: [float] for name in USAGE_SERIES},
        "ff_tokens": (int, None),
        "token_savings": (float, None),
    },
    "Usage": {
        **dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), int),
        "prompt_tokens_details": {"cached_tokens": int},
        "completion_tokens_details?": {"reasoning_tokens": int},
    },
    "Completion": {
        **_REPLY,
        "object": {"text_completion"},
        "choices": [{"text": str, "logprobs": (_TEXT_SCORES, None), **_CHOICE, **_PROMPT}],
        "kv_transfer_params?": dict,
    },
    "ChatCompletion": {
        **_REPLY,
        **_PROMPT,
        "object": {"chat.completion"},
        "choices": [{"message": _MESSAGE, "logprobs": (_CHAT_SCORES, None), **_CHOICE}],
        "warnings?": [str],
        "kv_transfer_params?": dict,
    },
    # It has more of the fields of OpenAI's, such as the settings that it repeats.
    "Response": {
        "id": str,
        "object": {"response"},
        "status": {"completed", "incomplete"},
        "output": [{"id": str, "type": {"reasoning", "message", "function_call"}}],
        "usage": dict.fromkeys(("input_tokens", "output_tokens", "total_tokens"), int),
        "warnings?": [str],
        **_COSTS,
        **_GUIDED,
    },
    "Model": {
        "id": str,
        "object": {"model"},
        "created": int,
        "owned_by": str,
        "max_model_len": (int, None),
        "status": {"value": {"loaded", "unloaded"}},
    },
}
_BY_PATH: Json = {
    "/v1/completions": "Completion",
    "/v1/chat/completions": "ChatCompletion",
    "/v1/chat/completions/render": {"model": str, "token_ids": [int]},
    "/v1/responses": "Response",
    "/v1/models": {"object": {"list"}, "data": ["Model"]},
    "/v1/models/{model}": "Model",
    "/tokenize": {"count": int, "max_model_len": int, "tokens": [int], "token_strs": ([str], None)},
    "/detokenize": {"prompt": str},
    "/health": {"status": str},
    "/reset": {"status": str},
}


def shared_schemas() -> Json:
    return {name: _schema(shape) for name, shape in _SHAPES.items()}


def reply_schema(path: str) -> Json:
    return _schema(_BY_PATH.get(path, dict))
