"""A drafter's checkpoint, checked against the model that it is to draft for."""

import logging
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from skipstone.checkpoint.config import Config
from skipstone.checkpoint.files import SPECULATOR_KEY
from skipstone.checkpoint.reader import Checkpoint
from skipstone.errors import ModelError
from skipstone.graph.plan import Plan, make_plan
from skipstone.graph.values import Tensor
from skipstone.models.architectures import build_graph
from skipstone.models.eagle3 import EMBEDDING, eagle3, tapped_layers

_log = logging.getLogger("skipstone")

# In the config.json of the heads that Skipstone trains.
VERSION_KEY, VERSION = "skipstone_drafter_version", 1
# A fine-tune's embedding is far closer to its base's than this. An unrelated one's is near 0.
_MIN_EMBEDDING_COSINE = 0.5


@dataclass(frozen=True)
class DrafterPlan:
    kind: Literal["model", "eagle3", "mtp"]
    checkpoint: Checkpoint
    plan: Plan
    target: Plan
    taps: tuple[int, ...]  # Which of the target's hidden states a head reads. A draft model: none.
    token_ids: NDArray[np.intp]  # The target's token id for each of the drafter's logits.


def check_drafter_config(config: dict[str, Any]) -> None:
    """Refuse what config.json alone rules out."""
    if config.get(VERSION_KEY, VERSION) != VERSION:
        raise ModelError("The drafter was made by a newer Skipstone. Upgrade, or train it again.")
    kind = config.get(SPECULATOR_KEY)
    if kind is None:
        if make_plan(build_graph(config)).recurrent_ops:
            raise ModelError(
                "The draft model has recurrent layers, which a drafter cannot have. Choose an "
                'EAGLE-3 head, or speculate with "auto", which uses the head that a model ships.'
            )
    elif kind != "eagle3":
        raise ModelError(
            f"The drafter is a speculator of the kind {kind!r:.80}. Choose an 'eagle3' one, or a "
            "small model with the same tokenizer."
        )


def has_mtp_head(model: Checkpoint) -> bool:
    """Whether the checkpoint holds an MTP head, and so can be given as its own drafter."""
    graph = build_graph(model.config).mtp_head
    if graph is None or not model.tensors.has((plan := make_plan(graph)).linears[0].name):
        return False
    try:
        model.require_all(plan.tensors())
    except ModelError as error:
        _log.warning("Speculating without the model's own prediction head. %s", error)
        return False
    return True


def plan_drafter(drafter: Checkpoint, target: Checkpoint, target_plan: Plan) -> DrafterPlan:
    if drafter is target and (graph := build_graph(target.config).mtp_head):
        plan, last = make_plan(graph), target_plan.output.id
        target.require_all(plan.tensors())
        token_ids = np.arange(plan.head.out.width)
        return DrafterPlan("mtp", target, plan, target_plan, (last,), token_ids)
    check_drafter_config(drafter.config)
    if SPECULATOR_KEY in drafter.config:
        return _plan_eagle3(drafter, target, target_plan)
    plan = make_plan(build_graph(drafter.config))
    drafter.require_all(plan.tensors())
    # Models of one family pad their vocabularies differently.
    shared = min(plan.head.out.width, target_plan.head.out.width)
    return DrafterPlan("model", drafter, plan, target_plan, (), np.arange(shared))


def wrong_target_error(drafter: Checkpoint, reason: str) -> ModelError:
    return ModelError(
        f"The drafter in {drafter.name} was made for another model: {reason}. Choose a drafter "
        'for this one, or speculate with "auto".'
    )


def _plan_eagle3(head: Checkpoint, target: Checkpoint, target_plan: Plan) -> DrafterPlan:
    config = Config(head.config)
    sizes = config.section("transformer_layer_config")
    embedding, layers = target_plan.embedding, target_plan.output.id
    vocabulary, hidden = embedding.shape
    width = sizes.size("hidden_size")
    if (expected := config.size("target_hidden_size", width)) != hidden:
        raise wrong_target_error(
            head, f"it reads states {expected} wide, and this model's are {hidden} wide"
        )
    if (expected := sizes.size("vocab_size")) != vocabulary:
        raise wrong_target_error(
            head, f"it knows {expected:,} tokens, and this model has {vocabulary:,}"
        )
    taps = tapped_layers(config, layers)
    if not all(0 <= tap <= layers for tap in taps):
        raise wrong_target_error(head, f"it reads the layers {taps}, and this model has {layers}")
    verifier = config.section("speculators_config").section("verifier")
    theirs = verifier.items("architectures", str)
    ours = Config(target.config).items("architectures", str)
    if theirs and ours and set(theirs).isdisjoint(ours):
        raise wrong_target_error(
            head, f"its verifier is a {theirs[0]!r}, and this model is a {ours[0]!r}"
        )

    shares = not head.tensors.has(EMBEDDING) and width == hidden
    plan = make_plan(eagle3(config, len(taps), embedding if shares else None))
    head.require_all(plan.tensors())
    # A name proves nothing, since models are moved and fine-tuned. But a head that froze a copy of
    # its verifier's embedding can be tested.
    name = verifier.text("name_or_path", "")
    frozen = not shares and width == hidden and not config.flag("embed_requires_grad", False)
    if frozen and not _is_named(target, name) and not _shares_embedding(head, target, embedding):
        raise wrong_target_error(
            head, f"its verifier is {name!r}, whose embedding is not this model's"
        )
    token_ids = _token_ids(head, plan.head.out.width, vocabulary)
    return DrafterPlan("eagle3", head, plan, target_plan, tuple(taps), token_ids)


def _is_named(model: Checkpoint, name: str) -> bool:
    last = name.rstrip("/").rpartition("/")[2]
    # A Hub download lies in models--owner--name/snapshots/revision.
    return last in ("", model.folder.name, model.folder.parent.parent.name.rpartition("--")[2])


def _shares_embedding(head: Checkpoint, target: Checkpoint, embedding: Tensor) -> bool:
    step = -(-embedding.shape[0] // 256)
    a = head.tensor(EMBEDDING)[::step].astype(np.float64)
    b = target.tensor(embedding.name)[::step].astype(np.float64)
    return bool(np.vdot(a, b) >= _MIN_EMBEDDING_COSINE * np.linalg.norm(a) * np.linalg.norm(b))


def _token_ids(head: Checkpoint, count: int, vocabulary: int) -> NDArray[np.intp]:
    ids: NDArray[np.intp] = np.arange(count)
    if count == vocabulary:
        return ids
    offsets = head.tensors.read_integers("d2t")
    if offsets.shape == ids.shape:
        ids += offsets
        if ids.min() >= 0 and ids.max() < vocabulary and len(set(ids.tolist())) == count:
            return ids
    raise ModelError(
        f"The tensor d2t in {head.folder} does not map the drafter's {count:,} tokens to as many "
        f"of the model's {vocabulary:,}. Save or download the drafter again."
    )
