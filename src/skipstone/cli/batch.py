"""`skipstone batch`: the rows go to OUTPUT, and the progress to stderr."""

import argparse
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from skipstone.cli import generate
from skipstone.cli.options import cluster, common, export, images, lora, server
from skipstone.cli.terminal import printable
from skipstone.errors import ConfigError, RequestError
from skipstone.load_options import LoadOptions

if TYPE_CHECKING:
    from skipstone.batch.base import RowAnswerer
    from skipstone.batch.job import BatchJob
    from skipstone.batch.rows import InputFile, Row
    from skipstone.loaded import LoadedModel
    from skipstone.types import Adapter

# Answers the windows of rows, and gives its second argument each one's line.
_Answer: TypeAlias = Callable[[Iterable[list["Row"]], Callable[[bytes], None]], None]

# The load options that change no answer. Any other is part of a job.
_NEUTRAL_OPTIONS = (
    *("threads", "kv_cache_bytes", "kv_cache_tokens", "prefix_cache", "speculate"),
    *("trust_remote_code", "prefix_cache_dir", "prefix_cache_dir_size", "task"),
    "gpu_memory_utilization",
)
# These are part of a job only if they are set, so that other jobs keep the ids that they had.
_IMAGE_OPTIONS = (
    *("language_model_only", "max_image_tokens", "limit_mm_per_prompt"),
    *("allowed_media_domains", "allowed_local_media_path"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL INPUT OUTPUT [options]"
    add = parser.add_argument
    add("model", metavar="MODEL", help=common.MODEL_HELP)
    add("input", type=Path, metavar="INPUT", help="a file of prompts, or of OpenAI batch requests")
    add("output", type=Path, metavar="OUTPUT", help="the replies: CSV if named .csv, else JSONL")
    prompt = parser.add_mutually_exclusive_group().add_argument
    prompt("--field", metavar="NAME", help="the key or column that holds the prompt")
    prompt(
        "--template",
        metavar="TEXT",
        help="make each prompt from a row's columns, as in 'Classify: {subject} {body}'",
    )
    kind = parser.add_mutually_exclusive_group().add_argument
    kind("--system", metavar="TEXT", help="the system message, for every chat that has none")
    kind("--raw", action="store_true", help="continue each text, and do not answer it as a message")
    add(
        "--extra-body",
        type=server.json_object,
        metavar="JSON",
        help="fields of the HTTP API, for every row that lacks them",
    )
    generate.add_constraint_arguments(parser)
    common.add_sampling_arguments(parser, max_tokens=None)
    export.add_folder_arguments(parser.add_argument_group("hidden-state export"))
    server.add_chat_arguments(parser)
    common.add_engine_arguments(parser)
    common.add_task_argument(parser)
    images.add_source_arguments(parser)
    lora.add_arguments(parser, serving=False)
    cluster.add_ray_argument(parser.add_argument_group("Ray"))


def run(args: argparse.Namespace) -> None:
    from skipstone.batch.journal import check_output_path, open_journal, was_started_as_jsonl
    from skipstone.batch.states import HiddenStatesFolder
    from skipstone.batch.table.output import CsvOutput
    from skipstone.progress import terminal_progress

    logging.basicConfig(format="%(levelname)s %(message)s")
    # What can be refused comes first: a mistake should not cost a download.
    if args.hidden_states_layers and not args.hidden_states_dir:
        raise ConfigError("Exporting needs a folder. Give --hidden-states-dir.")
    if args.ray:
        cluster.check_ray_arguments(args)
    output = Path(args.output).resolve()  # Writing through a link leaves it a link.
    is_named_csv = args.output.suffix.lower() == ".csv"
    is_csv = is_named_csv and not was_started_as_jsonl(output)
    check_output_path(output, is_csv=is_csv)
    source, settings = _read_input(args), _settings(args)
    table = CsvOutput(output, source, settings["defaults"]) if is_csv else None
    lora.check_arguments(args)
    open_job = _pooling_job if _needs_pooler(args, source) else _generating_job
    with ExitStack() as stack:
        job, answer = stack.enter_context(open_job(args, source, settings))
        journal = stack.enter_context(open_journal(output, job, source.count, table))
        if is_named_csv and not is_csv:
            print("This job was started as JSONL, so its output stays JSONL.", file=sys.stderr)
        elif args.output.suffix.lower() in (".tsv", ".xls", ".xlsx", ".ods"):
            print("The output will be JSONL. For a spreadsheet, name it .csv.", file=sys.stderr)
        if journal.done:
            print(f"{journal.done:,} of {source.count:,} rows are done.", file=sys.stderr)
        if job.hidden_states_dir:
            stack.enter_context(HiddenStatesFolder(job).claim(resuming=journal.done > 0))
        with terminal_progress() as progress:

            def on_line(line: bytes) -> None:
                journal.add(line)
                progress("Answering", journal.done, source.count)

            if journal.done < source.count:
                answer(source.windows(journal.is_done, raw=job.raw), on_line)
        journal.finish()
    summary = f"Wrote {source.count:,} rows to {args.output}."
    if journal.failed:
        summary += f" {journal.failed:,} failed, as on {journal.first_failure}"
    if journal.failed == source.count:
        raise RequestError(summary)
    print(printable(summary), file=sys.stderr)


def _read_input(args: argparse.Namespace) -> "InputFile":
    from skipstone.batch.rows import InputFile
    from skipstone.batch.template import PromptTemplate
    from skipstone.datafiles.records import MissingHeaderError

    template = None if args.template is None else PromptTemplate(args.template)
    try:
        return InputFile(args.input, args.field, template)
    except MissingHeaderError as error:
        hint = "--field NAME reads one column, and --template '{NAME} {NAME}' joins several."
        raise MissingHeaderError(f"{error} {hint}") from None


def _settings(args: argparse.Namespace) -> dict[str, Any]:
    defaults = common.sampling_fields(args)
    if constraint := generate.constraint_from(args):
        form = {kind: value for kind, value in asdict(constraint).items() if value is not None}
        defaults["structured_outputs"] = form
    folder = args.hidden_states_dir
    return {
        "field": args.field,
        "seed": args.seed or 0,
        "defaults": defaults | (args.extra_body or {}),
        "chat": server.chat_settings(args),
        "hidden_states_dir": str(Path(folder).expanduser().absolute()) if folder else None,
        "hidden_states_layers": args.hidden_states_layers,
        "system": args.system,
        "template": args.template,
    }


def _needs_pooler(args: argparse.Namespace, source: "InputFile") -> bool:
    """A decoder trained to embed or to rerank still generates, if no row asks for more."""
    from skipstone.backends.forecast import fetch_model
    from skipstone.checkpoint.tasks import model_task
    from skipstone.progress import terminal_progress

    if args.task != "auto" or not source.has_pooling_rows:
        return args.task in ("embed", "score")
    with terminal_progress() as progress:
        folder = fetch_model(args.model, LoadOptions(**common.engine_options(args)), progress)
    return model_task(folder) != "generate"


@contextmanager
def _pooling_job(
    args: argparse.Namespace, source: "InputFile", settings: dict[str, Any]
) -> Iterator[tuple["BatchJob", _Answer]]:
    from skipstone.batch.job import BatchJob, hash_model
    from skipstone.batch.pooling import PoolingAnswerer

    generating = {
        "--ray": args.ray,
        "--system": args.system is not None,
        "--lora-modules": args.lora_modules,
        "--hidden-states-dir": args.hidden_states_dir,
        "the sampling flags": common.sampling_fields(args),
        "the constraint": generate.constraint_from(args),
    }
    if flags := next(filter(generating.get, generating), None):
        raise ConfigError(f"{args.model} embeds or scores here. Leave out {flags}.")
    with closing(common.load_pooler_from(args)) as model:
        engine = {
            key: getattr(model.info, key) for key in ("task", "quantization", "max_model_len")
        }
        job = BatchJob(
            input_sha256=source.sha256,
            model_name=model.name,
            model_sha256=hash_model(model.folder, pooling=True),
            engine=engine,
            raw=args.raw,
            **settings,
        )
        yield job, partial(_answer_here, PoolingAnswerer(model, job))


@contextmanager
def _generating_job(
    args: argparse.Namespace, source: "InputFile", settings: dict[str, Any]
) -> Iterator[tuple["BatchJob", _Answer]]:
    with closing(common.load_model_from(args)) as model:
        adapters = {each.name: each.adapter for each in lora.load_modules(args, model)}
        job = _job(args, source, model, adapters, settings)
        yield job, partial(_answer, args, model, adapters, job)


def _job(
    args: argparse.Namespace,
    source: "InputFile",
    model: "LoadedModel",
    adapters: dict[str, "Adapter"],
    settings: dict[str, Any],
) -> "BatchJob":
    from skipstone.batch.job import BatchJob, hash_model
    from skipstone.checkpoint.hub import resolve_model
    from skipstone.export.states import choose_layers

    if args.hidden_states_dir:
        choose_layers(args.hidden_states_layers, model.info.num_layers)
    model.chat.configure(settings["chat"])
    if args.system is not None and model.template is None:
        raise ConfigError(
            f"{model.name} has no chat template, so it takes no system message. Leave out "
            "--system, or choose an instruction-tuned model."
        )
    engine = {k: v for k, v in common.engine_options(args).items() if k not in _NEUTRAL_OPTIONS}
    engine = {k: v for k, v in engine.items() if v or k not in _IMAGE_OPTIONS}
    info = model.info
    engine.update(  # What these turned out to be, whether or not they were given.
        backend="native" if info.name == "native" else info.isa,
        quantization=info.quantization,
        max_model_len=model.max_model_len,
    )
    if info.name == "native" and args.device == "cuda":  # Its replies are the CPU's.
        engine["device"] = "cpu"
    if adapters:  # A job without any keeps the id that it has always had.
        engine["adapters"] = {name: adapters[name].digest for name in sorted(adapters)}
    return BatchJob(
        input_sha256=source.sha256,
        model_name=model.name,
        model_sha256=hash_model(resolve_model(args.model)),
        engine=engine,
        raw=args.raw or model.template is None,
        **settings,
    )


def _answer(
    args: argparse.Namespace,
    model: "LoadedModel",
    adapters: dict[str, "Adapter"],
    job: "BatchJob",
    windows: Iterable[list["Row"]],
    on_line: Callable[[bytes], None],
) -> None:
    if args.ray:
        from skipstone.cluster.session import ray_session

        model.close()
        options = common.engine_options(args)
        with ray_session(args.ray, args.model, model, options, on_gpus=args.on_gpus) as (spec,):
            from skipstone.cluster.data import answer_on_ray

            answer_on_ray(spec, job, windows, on_line, adapters)
        return
    from skipstone.batch.answers import Answerer

    _answer_here(Answerer(model, job, adapters), windows, on_line)


def _answer_here(
    answerer: "RowAnswerer", windows: Iterable[list["Row"]], on_line: Callable[[bytes], None]
) -> None:
    import asyncio

    asyncio.run(answerer.answer_all((row for window in windows for row in window), on_line))
