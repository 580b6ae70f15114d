"""The second stage: steps of training, paced by the time left and saved as they go."""

import json
import logging
import random
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from skipstone.errors import ConfigError, ModelError, SkipstoneError
from skipstone.train.batch import PackedBatch, collate
from skipstone.train.clock import Stopwatch
from skipstone.train.device import working_dtype
from skipstone.train.examples import ExampleStore
from skipstone.train.files import write_whole
from skipstone.train.folder import RunFolder
from skipstone.train.head import Eagle3Head
from skipstone.train.muon import Muon
from skipstone.train.objective import acceptance, loss
from skipstone.train.save import save_drafter
from skipstone.train.start import target_embedding
from skipstone.train.target import Target
from skipstone.types import Progress

_log = logging.getLogger("skipstone")

_STEP_ROWS, _STEP_SLOTS = 1536, 8192  # A step takes examples until it has this many of either.
_LEAST_STEPS = 16  # In a pass over the data, so that little data still gets many updates.
_RATE, _WARM_STEPS, _COOLING = 0.012, 10, 0.7  # The rate falls to 0 over the last 70%.
_CONTINUED_RATE = 0.3  # Of the rate, for a head that has learnt already.
# From this share of the run on, drafts are unrolled this deep. A deeper step costs nearly as much
# as the first, and teaches little until the first is often right.
_DEPTHS = ((0.0, 1), (0.15, 2), (0.4, 4))
_POINTS = 10  # On the curve of acceptance.
_SAVE_EVERY_S = 60.0


@dataclass
class Evaluation:
    """Acceptance on the held-out examples after so much training."""

    seconds: float
    epochs: float
    length: float
    by_depth: list[float]


@dataclass
class TrainingState:
    """How far training has come."""

    rate: float
    steps: int = 0
    epoch: int = 0
    cursor: int = 0  # Among the examples, in this epoch's order.
    examples: int = 0  # In an epoch.
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    curve: list[Evaluation] = field(default_factory=list)


class Trainer:
    def __init__(self, run: RunFolder, head: Eagle3Head, course: TrainingState) -> None:
        self.head, self.course, self._run = head, course, run
        self.dtype = working_dtype(head.device)
        self._optimizer = Muon(head.weights, self.dtype)
        self._keys = sorted(key for key, rows in run.train.rows.items() if rows)
        self._step_rows = min(_STEP_ROWS, sum(run.train.rows.values()) // _LEAST_STEPS + 1)
        if 0 < course.examples < len(self._keys):
            _log.warning(
                "%d examples are new since training began, and the drafter's vocabulary does not "
                "grow. To fit it to them too, delete %s and run this again.",
                len(self._keys) - course.examples,
                run.checkpoint,
            )
            # Or a run that had finished its epochs would never look at them.
            seen = course.epoch * course.examples + course.cursor
            course.epoch, course.cursor = divmod(seen, len(self._keys))
        course.examples = len(self._keys)

    @classmethod
    def begin(cls, run: RunFolder, head: Eagle3Head, continued: bool) -> "Trainer":
        return cls(run, head, TrainingState(_RATE * (_CONTINUED_RATE if continued else 1)))

    @classmethod
    def resume(cls, run: RunFolder, target: Target, device: torch.device) -> "Trainer":
        try:
            with safe_open(run.checkpoint, framework="pt") as file:
                notes = file.metadata()
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            course = msgspec.json.decode(notes["course"], type=TrainingState)
            weights = {
                n.removeprefix("head."): t for n, t in tensors.items() if n.startswith("head.")
            }
            config, embedding = dict(json.loads(notes["config"])), target_embedding(target)
            head = Eagle3Head(config, weights, tensors["token_ids"], embedding, device)
            trainer = cls(run, head, course)
            for name, tensor in trainer._optimizer.state.items():
                if tensors[name].shape != tensor.shape:
                    raise ValueError(f"{name} has the wrong shape")
                tensor.copy_(tensors[name])
        except (SafetensorError, ModelError, ValueError, LookupError, TypeError) as error:
            raise ConfigError(
                f"{run.checkpoint} is damaged ({error}). Delete it to train again on the examples."
            ) from error
        return trainer

    @property
    def epochs(self) -> float:
        return self.course.epoch + self.course.cursor / len(self._keys)

    def train(self, budget_s: float, most_epochs: float, progress: Progress) -> None:
        """Go on until either limit. The schedule follows whichever is nearer."""
        course = self.course

        def done() -> float:
            return min(1.0, max(course.seconds / budget_s, self.epochs / most_epochs))

        with Stopwatch(course.seconds, course.cpu_seconds) as clock, _held_signals() as stopping:
            saved_s = course.seconds
            if not course.curve:
                self._evaluate()
            while (before := done()) < 1:
                progress("Training", int(1000 * before), 1000)
                self._step(before)
                course.seconds, course.cpu_seconds = clock.seconds(), clock.cpu_seconds()
                if due := int(_POINTS * done()) > int(_POINTS * before):
                    self._evaluate()
                if due or stopping() or course.seconds - saved_s >= _SAVE_EVERY_S:
                    self._save()
                    saved_s = course.seconds
                    if stopping():
                        break
        progress("Training", 1000, 1000)

    def _step(self, done: float) -> None:
        course = self.course
        depth = max(depth for start, depth in _DEPTHS if done >= start)
        noise = torch.Generator().manual_seed(course.steps)
        value = loss(self.head, self._next_batch(), depth, self.dtype, noise)
        if not value.isfinite():
            raise SkipstoneError(
                f"The loss is {value.item()} at step {course.steps + 1}. If the states came from "
                "elsewhere, check that this model made them."
            )
        value.backward()  # type: ignore[no-untyped-call]
        course.steps += 1
        share = min(1.0, course.steps / _WARM_STEPS, (1 - done) / _COOLING)
        self._optimizer.step(share * course.rate, course.steps)

    def _next_batch(self) -> PackedBatch:
        course, order = self.course, self._keys.copy()
        random.Random(course.epoch).shuffle(order)
        batch = next(
            batches(
                self._run.train, order[course.cursor :] or order, self._step_rows, self.head.device
            )
        )
        course.cursor += len(batch.lengths)
        self._run.train.prefetch(order[course.cursor :][: 2 * len(batch.lengths)])
        if course.cursor >= len(order):
            course.epoch, course.cursor = course.epoch + 1, 0
        return batch

    def _evaluate(self) -> None:
        examples = self._run.held_out
        keys = sorted(key for key, rows in examples.rows.items() if rows)
        held_out = batches(examples, keys, _STEP_ROWS, self.head.device)
        found = acceptance(self.head, held_out, self.dtype)
        point = Evaluation(self.course.seconds, self.epochs, found.length, found.by_depth)
        self.course.curve.append(point)

    def _save(self) -> None:
        """The drafter goes first, so a checkpoint that says "finished" always has its drafter."""
        head = self.head
        save_drafter(head, self._run.path)
        tensors = {f"head.{name}": weight for name, weight in head.weights.items()}
        tensors |= self._optimizer.state | {"token_ids": head.token_ids}
        stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        course = msgspec.json.encode(self.course).decode()
        notes = {"config": json.dumps(head.config), "course": course}
        write_whole(self._run.checkpoint, save(stored, notes))


def batches(
    examples: ExampleStore, keys: list[str], rows: int, device: torch.device
) -> Iterator[PackedBatch]:
    taken = []
    for key in keys:
        taken.append(examples.read(key))
        full = sum(len(example.top_ids) for example in taken) >= rows
        if full or sum(len(e.token_ids) for e in taken) >= _STEP_SLOTS or key == keys[-1]:
            yield collate(taken, device)
            taken = []


@contextmanager
def _held_signals() -> Iterator[Callable[[], bool]]:
    """Put off Ctrl-C and SIGTERM until the block ends, so that no step is torn or lost."""
    caught: list[int] = []
    numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) != signal.SIG_IGN]
    before = {}
    if threading.current_thread() is threading.main_thread():
        before = {n: signal.signal(n, lambda number, _: caught.append(number)) for n in numbers}
    try:
        yield lambda: bool(caught)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if caught:
        signal.raise_signal(caught[0])
