"""`skipstone serve`."""

import argparse
import gc
import json
import logging
from contextlib import closing
from typing import TYPE_CHECKING

from skipstone.cli.options import add_model_arguments, load_model_from
from skipstone.cli.terminal import printable

if TYPE_CHECKING:
    from skipstone.loaded import LoadedModel


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port, from 0 to 65535")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)"
    )
    parser.add_argument(
        "--port", type=_port, default=8000, help="0 takes any free port (default: 8000)"
    )
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from skipstone.server import listener

    logging.basicConfig(format="%(levelname)s: %(message)s")
    # Start-up makes many objects and little garbage, so collecting as usual only slows it.
    usual = gc.get_threshold()
    gc.set_threshold(200_000)
    # The address comes first: a taken port should not cost a download.
    with listener.claim(args.host, args.port) as sock, closing(load_model_from(args)) as model:
        from skipstone.server.app import create_app
        from skipstone.server.guards import is_loopback
        from skipstone.server.runner import HttpServer
        from skipstone.server.served import ServedModels
        from skipstone.server.settings import Settings

        settings = Settings(allowed_hosts=() if is_loopback(sock.getsockname()[0]) else ("*",))
        server = HttpServer(create_app(ServedModels(model), settings))
        # What exists now lives for good. Without this, each full collection would walk it all and
        # stall every stream.
        gc.freeze()
        gc.set_threshold(*usual)
        listener.listen(sock)
        print(_banner(model, listener.url_of(sock)), flush=True)
        server.run([sock])


def _banner(model: "LoadedModel", url: str) -> str:
    if model.template is None:
        route, body = "completions", json.dumps({"prompt": "The capital of France is"})
    else:
        question = {"role": "user", "content": "What is the capital of France?"}
        route, body = "chat/completions", json.dumps({"messages": [question]})
    facts = model.facts
    return (
        f"Serving {printable(model.name)} at {url}/v1\n"
        f"Quantization {facts['quantization']}, {facts['isa']} kernels, "
        f"threads {facts['threads']}, context {model.max_model_len:,} tokens. Ctrl-C stops it.\n\n"
        f"  curl {url}/v1/{route} -H 'Content-Type: application/json' \\\n"
        f"    -d '{body}'\n"
    )
