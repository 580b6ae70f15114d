"""The flags of `serve` that are its own, and the server's settings that they become."""

import argparse
import json
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skipstone.cli.options.common import byte_size, positive_int, token_count
from skipstone.errors import ConfigError
from skipstone.server.settings import IMAGE_BODY_FACTOR, MAX_BODY_BYTES, MAX_QUEUE, ServerSettings

if TYPE_CHECKING:
    from skipstone.chat.settings import ChatSettings

_KEY_VARIABLES = ("SKIPSTONE_API_KEY", "VLLM_API_KEY")
_LOG_LEVELS = ("debug", "info", "warning", "error", "critical")


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object, such as '{{\"a\": 1}}'")
    return value


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port, from 0 to 65535")
    return int(text)


def name_list(text: str) -> list[str]:
    """Joined by commas, or a JSON list as vLLM takes them."""
    try:
        names = json.loads(text) if text.lstrip().startswith('["') else text.split(",")
    except ValueError:
        names = [""]
    if not all(isinstance(name, str) and name.strip() for name in names):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of names, such as a,b")
    return [name.strip() for name in names]


def _timeout_s(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds") from None
    return seconds if seconds > 0 else math.inf


def add_server_arguments(parser: argparse.ArgumentParser) -> None:
    def add_list(group: "argparse._ArgumentGroup", flag: str, meaning: str) -> None:
        group.add_argument(flag, type=name_list, action="extend", metavar="A,B", help=meaning)

    group = parser.add_argument_group("server")
    add = group.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=_port, default=8000, help="0 takes any free port (default: %(default)s)")
    add(
        "--log-level",
        "--uvicorn-log-level",
        type=str.lower,
        choices=_LOG_LEVELS,
        default="info",
        help="info has one line a request (default: %(default)s)",
    )
    add(
        "--seed",
        "--default-seed",
        type=int,
        metavar="N",
        help="starts the series of seeds for requests that have none",
    )
    add(
        "--record",
        type=Path,
        metavar="FILE",
        help="append every prompt and reply to this file, for `skipstone train` (default: none)",
    )
    add("--max-num-seqs", type=positive_int, metavar="N", help="the most sequences in a batch")
    add(
        "--max-num-batched-tokens",
        "--cb-max-batch-tokens",
        type=token_count,
        metavar="N",
        help="the most tokens in one pass",
    )

    group = parser.add_argument_group("models")
    add = group.add_argument
    add(
        "--served-model-name",
        nargs="+",
        metavar="NAME",
        help="what requests call the first MODEL; '*' is any name",
    )
    add_list(
        group,
        "--allowed-models",
        "models to load on demand; ollama:* is all of Ollama's (default, with no MODEL: those in "
        "the Hugging Face cache)",
    )
    add(
        "--model-timeout",
        type=_timeout_s,
        default=300,
        metavar="SECONDS",
        help="unload such a model when idle this long; 0 is never (default: %(default)s)",
    )

    group = parser.add_argument_group("guards")
    add = group.add_argument
    # One value a flag: were it several, a MODEL that came next would become a key.
    add(
        "--api-key",
        action="append",
        metavar="KEY",
        help=f"require this key; may be repeated (default: ${_KEY_VARIABLES[0]})",
    )
    add_list(group, "--allowed-origins", "the web pages that may call from a browser; * is any")
    add("--enable-cors", action="store_true", help="the same as --allowed-origins '*'")
    add_list(group, "--allowed-hosts", "names for this server besides localhost; * is any")
    add(
        "--max-body-bytes",
        type=byte_size,
        default=MAX_BODY_BYTES,
        metavar="SIZE",
        help=f"the largest request; with its images, {IMAGE_BODY_FACTOR} times this "
        f"(default: {MAX_BODY_BYTES >> 20}MiB)",
    )
    add(
        "--max-queue",
        type=positive_int,
        default=MAX_QUEUE,
        metavar="N",
        help="the most sequences running or waiting (default: %(default)s)",
    )

    add_chat_arguments(parser)


def add_chat_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("chat").add_argument
    add("--chat-template", metavar="JINJA", help="a file or a text, in place of the model's own")
    add(
        "--default-chat-template-kwargs",
        "--chat-template-kwargs",
        type=json_object,
        metavar="JSON",
        help="variables for the template, under each request's own",
    )
    add(
        "--reasoning",
        choices=("on", "off", "auto"),
        default="auto",
        help="sets the template's enable_thinking (default: %(default)s)",
    )
    add("--tool-call-parser", metavar="NAME", help="(default: chosen from the template)")
    add("--reasoning-parser", metavar="NAME", help="(default: chosen from the template)")


def server_settings(args: argparse.Namespace, *, public: bool) -> ServerSettings:
    # As browsers spell them.
    origins = [origin.lower().rstrip("/") for origin in args.allowed_origins or ()]
    for origin in origins:
        if origin != "*" and "://" not in origin:
            raise ConfigError(
                f"{origin!r} is not an origin. Give --allowed-origins a scheme too, as in "
                "http://localhost:3000."
            )
    # Only on loopback can the server know every name that it has.
    hosts = args.allowed_hosts or (["*"] if public else [])
    return ServerSettings(
        api_keys=_api_keys(args),
        allowed_hosts=hosts,
        allowed_origins=["*"] if args.enable_cors else origins,
        max_body_bytes=args.max_body_bytes,
        max_queue=args.max_queue,
        seed=args.seed,
    )


def _api_keys(args: argparse.Namespace) -> list[str]:
    inherited = [os.environ[name] for name in _KEY_VARIABLES if os.environ.get(name)]
    keys = [key.strip() for key in args.api_key or inherited[:1]]
    if not all(key and key.isascii() and key.isprintable() for key in keys):
        raise ConfigError("An API key is empty, or cannot go in a header. Use printable ASCII.")
    return keys


def chat_settings(args: argparse.Namespace) -> "ChatSettings":
    from skipstone.chat.settings import ChatSettings

    return ChatSettings(
        template=args.chat_template,
        template_kwargs=args.default_chat_template_kwargs or {},
        reasoning=args.reasoning,
        tool_call_parser=args.tool_call_parser,
        reasoning_parser=args.reasoning_parser,
    )
