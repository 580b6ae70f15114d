"""A whole run: collect, train, measure. Each stage resumes where an earlier run stopped."""

import logging

import torch

from skipstone.backends.draft_plan import DrafterPlan, check_drafter_config, plan_drafter
from skipstone.bench.harness.results import Report
from skipstone.checkpoint.hub import resolve_model
from skipstone.checkpoint.reader import Checkpoint
from skipstone.errors import ConfigError
from skipstone.export.states import choose_layers
from skipstone.machine import keep_freed_memory
from skipstone.train.data.exported import read_exported
from skipstone.train.data.gather import collect_examples
from skipstone.train.data.inputs import ExampleInput, read_inputs
from skipstone.train.eagle3.initialize import check_trainable, load_head, new_head
from skipstone.train.eagle3.trainer import Trainer
from skipstone.train.folder import RunFolder, open_run
from skipstone.train.options import TrainOptions
from skipstone.train.report import write_report
from skipstone.train.target import TargetModel
from skipstone.types import Progress

_log = logging.getLogger("skipstone")

_MIN_USEFUL_PROMPTS = 300
_MEASURING_SHARE = 0.03  # Of the time budget.
_MIN_TRAINING_SHARE = 0.1


def train(options: TrainOptions, progress: Progress) -> Report:
    """All the input is checked before any work is done."""
    device = _choose_device(options.device)
    if options.threads:
        torch.set_num_threads(options.threads)
    target = TargetModel(options.model, options.quantization, progress)
    earlier = _initial_drafter(options, target, progress)
    inputs, taps = _read_data(options, target, earlier)
    with open_run(options.out, target) as run:
        _record_taps(run, taps, target)
        collect_examples(run, target, inputs, options, progress)
        _require_examples(run)
        if run.checkpoint.exists():
            trainer = Trainer.resume(run, target, device)
        elif earlier:
            trainer = Trainer.begin(run, load_head(earlier, target, run.train, device), True)
        else:
            head = new_head(target, run.info.layers, run.train, device)
            trainer = Trainer.begin(run, head, False)
        keep_freed_memory()
        total_s = 60 * options.minutes
        left_s = (1 - _MEASURING_SHARE) * total_s - run.info.data_s
        trainer.train(max(left_s, _MIN_TRAINING_SHARE * total_s), options.epochs, progress)
        return write_report(run, trainer, target, options, progress)


def _initial_drafter(
    options: TrainOptions, target: TargetModel, progress: Progress
) -> DrafterPlan | None:
    if options.init is None:
        return None
    folder = resolve_model(options.init, progress, check=check_drafter_config)
    earlier = plan_drafter(Checkpoint(folder), target.checkpoint, target.plan)
    check_trainable(earlier)
    return earlier


def _read_data(
    options: TrainOptions, target: TargetModel, earlier: DrafterPlan | None
) -> tuple[list[ExampleInput], list[int] | None]:
    """The prompts, and the target's layers to tap, if a flag or an input file fixes them."""
    taps = list(choose_layers(options.layers, target.num_layers)) if options.layers else None
    if earlier:
        taps = _require_same_layers(taps, list(earlier.taps), "The drafter of --init reads")
    inputs: list[ExampleInput] = []
    for file in options.prompts:
        inputs += read_inputs(file, target, options.field, options.regenerate)
    if options.states:
        exported, theirs = read_exported(options.states, target, taps)
        taps = _require_same_layers(taps, theirs, "The files of --states hold")
        inputs += exported
    if (count := len({item.key for item in inputs})) < 2:
        raise ConfigError(
            f"The data has {count} distinct prompts that fit the model, and a run needs one to "
            "learn from and one to hold out. Give a few thousand."
        )
    if count < _MIN_USEFUL_PROMPTS:
        _log.warning(
            "%d distinct prompts are too few to learn much from. A drafter needs at least %d, and "
            "does best with a few thousand.",
            count,
            _MIN_USEFUL_PROMPTS,
        )
    return inputs, taps


def _require_same_layers(asked: list[int] | None, found: list[int], source: str) -> list[int]:
    if asked and asked != found:
        raise ConfigError(
            f"{source} the layers {found}, but other arguments call for {asked}. Make them agree."
        )
    return found


def _record_taps(run: RunFolder, taps: list[int] | None, target: TargetModel) -> None:
    if run.train.rows or run.held_out.rows:
        _require_same_layers(taps, run.info.layers, f"The run in {run.path} has collected")
    else:
        run.info.layers = taps or list(choose_layers(None, target.num_layers)[:-1])
        run.save_info()


def _require_examples(run: RunFolder) -> None:
    if not (any(run.train.rows.values()) and any(run.held_out.rows.values())):
        raise ConfigError(
            "Too few replies were collected to train on some and hold others out. Raise --minutes, "
            "--disk-budget or --max-tokens, or give more prompts."
        )


def _choose_device(name: str | None) -> torch.device:
    if name is None:
        gpu = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
        return gpu or torch.device("cpu")
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0][:120]
        raise ConfigError(f"torch cannot use {name!r} ({reason}). Try --device cpu.") from None
    return device
