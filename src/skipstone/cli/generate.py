"""`skipstone generate`: the reply goes to stdout and all else to stderr, so that it pipes."""

import argparse
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from skipstone.cli import attachments
from skipstone.cli.options import common, images
from skipstone.datafiles.text import read_text
from skipstone.errors import RequestError
from skipstone.types import Constraint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prompt", required=True, metavar="TEXT", help="the text to continue; - reads stdin"
    )
    parser.add_argument(
        "--chat", action="store_true", help="answer the prompt as a user's message instead"
    )
    images.add_file_arguments(parser, "answer the prompt about this image, as --chat does")
    add_constraint_arguments(parser)
    common.add_sampling_arguments(parser, max_tokens=256)
    common.add_model_arguments(parser)


def add_constraint_arguments(parser: argparse.ArgumentParser) -> None:
    forms = parser.add_argument_group("constraint, if any").add_mutually_exclusive_group()
    forms.add_argument(
        "--json-schema",
        metavar="SCHEMA",
        help="reply in JSON that fits this schema, or this file's",
    )
    forms.add_argument("--regex", metavar="PATTERN", help="reply with text that matches it")
    forms.add_argument(
        "--choice", action="append", metavar="TEXT", help="reply with one of these; repeat it"
    )
    forms.add_argument("--grammar", metavar="FILE", help="follow this Lark or GBNF grammar")


def run(args: argparse.Namespace) -> None:
    from skipstone.cli.printing import describe, print_reply
    from skipstone.frontend.prepare import prepare
    from skipstone.frontend.request import ChatRequest, CompletionRequest, GenerationOptions

    text = _read_stdin() if args.prompt == "-" else args.prompt
    params = replace(common.sampling_params_from(args), constraint=constraint_from(args))
    files = attachments.read_images(args.image or ())
    with closing(common.load_model_from(args)) as model:
        if files:
            attachments.require_images(model)
        request: ChatRequest | CompletionRequest
        messages, settings = (
            [attachments.user_message(text, files)],
            GenerationOptions(params=params),
        )
        # A chat's reasoning goes to stderr, so that stdout fits a constraint.
        if files or (args.chat and params.constraint):
            request = ChatRequest(messages=messages, options=settings)
        else:
            prompt = model.chat.prompt(messages).token_ids if args.chat else text
            request = CompletionRequest(prompts=[prompt], options=settings)
        printed = print_reply(prepare(model, request), verbatim=not sys.stdout.isatty())
    print(flush=True)
    print(describe(printed, params), file=sys.stderr)
    if printed.finish_reason is None:
        raise KeyboardInterrupt


def constraint_from(args: argparse.Namespace) -> Constraint | None:
    if (schema := args.json_schema) is not None:
        inline = schema.lstrip().startswith("{")
        constraint = Constraint(json=schema if inline else read_text(Path(schema)))
    elif args.grammar is not None:
        constraint = Constraint(grammar=read_text(Path(args.grammar)))
    elif args.regex is not None or args.choice:
        constraint = Constraint(regex=args.regex, choice=args.choice)
    else:
        return None
    from skipstone.grammar.source import grammar_source

    grammar_source(constraint)  # A typing mistake should not wait for the model to load.
    return constraint


def _read_stdin() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise RequestError(
            f"The prompt on stdin is not UTF-8, at byte {error.start}. Convert it with iconv."
        ) from None
