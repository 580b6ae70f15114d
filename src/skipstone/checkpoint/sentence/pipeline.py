"""Everything that a model's files say about the way from a text to a vector or a score."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from skipstone.checkpoint.config import Config
from skipstone.checkpoint.kinds import has_head, label_count
from skipstone.checkpoint.sentence import modules
from skipstone.checkpoint.sentence.modules import MODULES, Module
from skipstone.checkpoint.sentence.stages import (
    Dense,
    LogitScore,
    Pooling,
    Settings,
    Stage,
    read_stage,
    torch_class,
    unknown_module_error,
)
from skipstone.errors import ModelError
from skipstone.load_options import Task

_MODEL_TYPES = ("SentenceTransformer", "CrossEncoder")
_ACTIVATIONS = ("Sigmoid", "Identity")


@dataclass(frozen=True)
class MessageForm:
    """Texts reach the model as messages, through its chat template."""

    structured: bool = False  # Whether a message's content is a list of parts.
    variables: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    task: Task
    # Empty for a reranker that ends in its checkpoint's own classifier or LM head.
    stages: tuple[Stage, ...] = ()
    from_modules: bool = False  # Otherwise these are the defaults for its architecture.
    max_length: int | None = None
    lower_case: bool = False
    messages: MessageForm | None = None
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    truncate_dim: int | None = None
    sigmoid: bool = True  # For a reranker.

    @property
    def pooling(self) -> Pooling | None:
        return next((stage for stage in self.stages if isinstance(stage, Pooling)), None)


def read_pipeline(root: Path, config: Mapping[str, Any], task: Task) -> Pipeline:
    """As sentence-transformers does, this ignores modules that were saved for the other task."""
    listed = modules.read_modules(root)
    if listed and modules.modules_task(listed, root) == task:
        pipeline = _from_modules(root, Config(config), listed, task)
    elif task == "embed":
        mode = Pooling(("lasttoken",) if has_head(config, "ForCausalLM") else ("mean",))
        pipeline = Pipeline(task=task, stages=(mode,))
    else:
        pipeline = Pipeline(task=task, sigmoid=_has_sigmoid(Config(config), Config({})))
    classifies = not pipeline.stages and has_head(config, "ForSequenceClassification")
    if classifies and (labels := label_count(config)) != 1:
        raise ModelError(
            f"{root} is a classifier with {labels} labels, and a reranker has one. Choose a "
            "reranker, such as cross-encoder/ms-marco-MiniLM-L6-v2."
        )
    return pipeline


def _from_modules(root: Path, config: Config, listed: list[Module], task: Task) -> Pipeline:
    model = Settings(root, modules.MODEL_SETTINGS, optional=True)
    if model.text("model_type", _MODEL_TYPES[0]) not in _MODEL_TYPES:
        raise model.error("model_type", f"must be {' or '.join(_MODEL_TYPES)}")
    if listed[0].kind != "Transformer":
        raise unknown_module_error(root, listed[0])
    names = [listed[0].file(name) for name in modules.TRANSFORMER_SETTINGS]
    own = Settings(root, next((n for n in names if (root / n).exists()), names[0]), optional=True)
    prompts = _prompts(model)
    default = model.text("default_prompt_name", "")
    if default and default not in prompts:
        raise model.error("default_prompt_name", "must be one of its prompts")
    pipeline = Pipeline(
        task=task,
        stages=_stages(root, listed[1:], task),
        from_modules=True,
        max_length=own.size("max_seq_length") if "max_seq_length" in own else None,
        lower_case=own.flag("do_lower_case", False),
        messages=_message_form(own),
        prompts=prompts,
        default_prompt=prompts.get(default, "") if default else "",
    )
    if task == "score":
        return replace(pipeline, sigmoid=_has_sigmoid(config, model))
    dimensions = model.size("truncate_dim") if "truncate_dim" in model else None
    return replace(pipeline, truncate_dim=dimensions)


def _stages(root: Path, listed: list[Module], task: Task) -> tuple[Stage, ...]:
    stages: list[Stage] = []
    for module in listed:
        if (stage := read_stage(root, module)) is None:
            continue
        makes_one_row = isinstance(stage, Pooling | LogitScore)
        if makes_one_row == bool(stages) or any(map(_gives_scores, stages)):
            raise unknown_module_error(root, module)
        stages.append(stage)
    ends_well = _gives_scores(stages[-1]) == (task == "score") if stages else task == "score"
    if not ends_well:
        wanted = "a score" if task == "score" else "one vector for a text"
        raise ModelError(f"The modules in {root / MODULES} do not give {wanted}. {modules.REMEDY}")
    return tuple(stages)


def _gives_scores(stage: Stage) -> bool:
    return isinstance(stage, LogitScore) or (isinstance(stage, Dense) and stage.gives_scores)


def _prompts(model: Settings) -> dict[str, str]:
    match model.values.get("prompts") or {}:
        case dict(named) if all(_is_text(text or "") and _is_text(n) for n, text in named.items()):
            return {name: text or "" for name, text in named.items()}
    raise model.error("prompts", "must give each name a text")


def _is_text(value: object) -> bool:
    """JSON can spell half of a surrogate pair, which the tokenizer would refuse."""
    return isinstance(value, str) and value.encode(errors="replace").decode() == value


def _message_form(own: Settings) -> MessageForm | None:
    match own.values:
        case {"modality_config": {"message": dict(form)}}:
            structured = form.get("format") == "structured"
        case _:
            return None
    match own.values:
        case {"processing_kwargs": {"chat_template": dict(variables)}}:
            return MessageForm(structured, variables)
    return MessageForm(structured)


def _has_sigmoid(config: Config, model: Config) -> bool:
    """Each version has kept a cross-encoder's activation somewhere else. The newest place wins."""
    places = (
        (model, "activation_fn"),
        (config.section("sentence_transformers"), "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    )
    settings, key = next((place for place in places if place[1] in place[0]), places[0])
    return torch_class(settings, key, _ACTIVATIONS, "Sigmoid") == "Sigmoid"
