"""`skipstone generate`: the reply goes to stdout and all else to stderr, so that it pipes."""

import argparse
import sys
from contextlib import closing

from skipstone.cli import options
from skipstone.errors import RequestError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prompt", required=True, metavar="TEXT", help="the text to continue; - reads stdin"
    )
    parser.add_argument(
        "--chat", action="store_true", help="answer the prompt as a user's message instead"
    )
    options.add_sampling_arguments(parser, max_tokens=256)
    options.add_model_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from skipstone.cli.printing import describe, print_reply

    text = _read_stdin() if args.prompt == "-" else args.prompt
    params = options.sampling_params_from(args)
    with closing(options.load_model_from(args)) as model:
        if args.chat:
            prompt = model.encode_chat([{"role": "user", "content": text}])
        else:
            prompt = model.tokenizer.encode(text)
        printed = print_reply(model, prompt, params, verbatim=not sys.stdout.isatty())
    print(flush=True)
    print(describe(printed, params), file=sys.stderr)
    if printed.finish_reason is None:
        raise KeyboardInterrupt


def _read_stdin() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise RequestError(
            f"The prompt on stdin is not UTF-8, at byte {error.start}. Convert it with iconv."
        ) from None
