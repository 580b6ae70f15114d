"""`skipstone embed`: the vectors go to OUTPUT, and the progress to stderr."""

import argparse
import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from skipstone.cli.options import common
from skipstone.cli.terminal import printable
from skipstone.errors import ConfigError

if TYPE_CHECKING:
    from skipstone.batch.embed.job import EmbedJob
    from skipstone.batch.embed.texts import TextFile
    from skipstone.pooling.worker import LoadedPooler


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL INPUT OUTPUT [options]"
    add = parser.add_argument
    add("model", metavar="MODEL", help="an embedder: a folder, or owner/name on the Hub")
    add("input", type=Path, metavar="INPUT", help="lines of text, JSONL, JSON, CSV or TSV")
    add("output", type=Path, metavar="OUTPUT", help="a .jsonl or .npy file, in INPUT's order")

    add = parser.add_argument_group("rows").add_argument
    add("--field", metavar="NAME", help="the key or column that holds the text")
    add("--id-field", metavar="NAME", help="the key or column that holds the id")
    add("--truncate", action="store_true", help="embed the start of a text that is too long")
    add("--skip-bad-rows", action="store_true", help="leave out rows that cannot be embedded")

    group = parser.add_argument_group("vectors", "Unless given, these follow the model's own.")
    add = group.add_mutually_exclusive_group().add_argument
    add("--prompt", metavar="TEXT", help="put this before each text, as in 'passage: '")
    add("--prompt-name", metavar="NAME", help="use this one of the model's prompts, as in query")
    add = group.add_argument
    add("--dimensions", type=common.positive_int, metavar="N", help="keep the first N of each")
    add("--normalize", action=argparse.BooleanOptionalAction, help="scale each to length 1")

    group = parser.add_argument_group("engine")
    common.add_task_argument(group)
    common.add_threads_argument(group)
    common.add_quantization_argument(group)
    group.add_argument(
        "--max-model-len",
        type=common.token_count,
        metavar="N",
        help="the most tokens in a text (default: the model's own length)",
    )


def run(args: argparse.Namespace) -> None:
    from skipstone.batch.embed.journal import open_journal
    from skipstone.batch.embed.output import VectorFiles
    from skipstone.batch.embed.run import FileEmbedder
    from skipstone.batch.embed.texts import TextFile
    from skipstone.progress import terminal_progress

    # What can be refused comes first: a mistake should not cost a download.
    if args.input.resolve() == args.output.resolve():
        raise ConfigError(f"{args.output} is the input. Name a new file for the output.")
    output = VectorFiles(args.output)
    source = TextFile(args.input, args.field, args.id_field, skip_bad_rows=args.skip_bad_rows)
    with closing(common.load_pooler_from(args)) as model:
        job = _job(args, source, model)
        embedder, finished = FileEmbedder(model, job, source), output.exist(job)
        with open_journal(output.path, job) as journal:
            if journal.done:
                print(f"{journal.done:,} of {source.count:,} rows are done.", file=sys.stderr)
            with terminal_progress() as progress:
                bad = embedder.check(progress) if finished or not journal.done else None
                if not finished:
                    embedder.embed(journal, progress)
            count = source.count - bad.count if bad else journal.vectors
            if finished:
                output.check_whole(job, count, embedder.width)
            else:
                output.write(job, journal, embedder.width)
            journal.remove()
    vectors = f"{count:,} vector{'s' * (count != 1)} of {embedder.width} dimensions"
    summary = f"Wrote {vectors} to {args.output}"
    if finished:
        summary = f"{args.output} already has its {vectors}"
    if output.is_array:
        summary += f", with their ids in {output.rows_path.name}"
    if count < source.count:
        summary += f". Skipped {source.count - count:,} of {source.count:,} rows"
    summary += f", as on line {bad.first.line}: {bad.first.problem}" if bad and bad.first else "."
    print(printable(summary), file=sys.stderr)


def _job(args: argparse.Namespace, source: "TextFile", model: "LoadedPooler") -> "EmbedJob":
    from skipstone.batch.embed.job import EmbedJob
    from skipstone.batch.job import hash_model

    flags = ("field", "id_field", "prompt", "prompt_name", "dimensions", "normalize", "truncate")
    return EmbedJob(
        input_sha256=source.sha256,
        model_name=model.name,
        model_sha256=hash_model(model.folder, pooling=True),
        engine={"quantization": model.info.quantization, "max_model_len": model.max_model_len},
        **{name: getattr(args, name) for name in (*flags, "skip_bad_rows")},
    )
