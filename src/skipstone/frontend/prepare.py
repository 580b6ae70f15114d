"""From a request to the engine's checked requests: template, tokens, constraint and truncation.

Tokenizing and compiling a grammar take time, so keep all of this off an event loop.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

from skipstone.chat.prompt import ChatPrompt
from skipstone.errors import RequestError
from skipstone.frontend.errors import rename_fields, rename_mentions
from skipstone.frontend.events import PreparedPrompt
from skipstone.frontend.generation import Generation
from skipstone.frontend.group import PromptGroups
from skipstone.frontend.images import expand_markers
from skipstone.frontend.infill import read_suffix
from skipstone.frontend.request import ChatRequest, CompletionRequest, GenerationOptions
from skipstone.images.placement import PlacedImage, cut_between_images
from skipstone.loaded import LoadedModel
from skipstone.types import ReplyMarkers, SamplingParams


def prepare(model: LoadedModel, request: ChatRequest | CompletionRequest) -> Generation:
    """Raises every RequestError that running the request would, before any work is queued."""
    (generation,) = prepare_all(model, [request])
    return generation


def prepare_all(
    model: LoadedModel, requests: Sequence[ChatRequest | CompletionRequest]
) -> Iterator[Generation]:
    """`prepare` for requests that have the same options. The scheduler counts them as one."""
    size = sum(1 if isinstance(each, ChatRequest) else len(each.prompts) for each in requests)
    groups = PromptGroups(model, size)
    for request in requests:
        with rename_fields(request.options.field_names):
            if isinstance(request, ChatRequest):
                generation = _prepare_chat(model, request, groups)
            else:
                generation = _prepare_completion(model, request, groups)
        yield generation


class RenderedPrompt(NamedTuple):
    token_ids: Sequence[int]
    warnings: list[str]


def render_prompt(model: LoadedModel, request: ChatRequest) -> RenderedPrompt:
    """A chat's prompt, however long it is, unless the request truncates it."""
    with rename_fields(names := request.options.field_names):
        prompt = _render(model, request, None)
        token_ids, _ = _truncate(model, request.options, prompt.token_ids, prompt.images)
    return RenderedPrompt(token_ids, [rename_mentions(text, names) for text in prompt.warnings])


def _prepare_chat(model: LoadedModel, chat: ChatRequest, groups: PromptGroups) -> Generation:
    options, rendered = chat.options, _render(model, chat, _token_limit(model, chat.options))
    params, markers = _with_structural_tag(model, options, rendered.markers)
    params, warnings = _relaxed(model, options, params)
    reply_format, tool_set, field_names = rendered.reply_format, rendered.reply_format.tool_set, {}
    # A beam search takes no constraint, which is an error only if the request demands one.
    wanted = tool_set.needs_constraint or not params.beam_width
    if tool_set.tools and chat.constrain_tool_calls and wanted:
        from skipstone.frontend.constraints.tools import tool_constraint

        calls = tool_constraint(model, reply_format, params.constraint, options.cache_salt)
        params, field_names = replace(params, constraint=calls.constraint), {"constraint": "tools"}
        reply_format = reply_format._replace(schemas=calls.schemas)
        warnings = [*warnings, *calls.warnings]
    with rename_fields(field_names):
        kept = _truncate(model, options, rendered.token_ids, rendered.images)
        request = groups.get(options, params, markers).check(*kept)
    prompt = PreparedPrompt(token_ids=request.prompt, echo=rendered.continued if chat.echo else "")
    warnings = [
        rename_mentions(text, options.field_names) for text in (*rendered.warnings, *warnings)
    ]
    return Generation(model, options, [request], [prompt], reply_format, warnings)


def _render(model: LoadedModel, chat: ChatRequest, limit: int | None) -> ChatPrompt:
    return model.chat.prompt(
        chat.messages,
        tools=chat.tools,
        tool_choice=chat.tool_choice,
        parallel_tool_calls=chat.parallel_tool_calls,
        documents=chat.documents,
        add_generation_prompt=chat.add_generation_prompt,
        continue_final_message=chat.continue_final_message,
        add_special_tokens=chat.add_special_tokens,
        chat_template_kwargs=chat.chat_template_kwargs,
        thinking_token_budget=chat.thinking_token_budget,
        limit=limit,
    )


def _prepare_completion(
    model: LoadedModel, completion: CompletionRequest, groups: PromptGroups
) -> Generation:
    options, tokenizer, infill = completion.options, model.tokenizer, read_suffix(model, completion)
    params, markers = _with_structural_tag(model, options, None)
    params, warnings = _relaxed(model, options, params)
    if infill and not params.ignore_eos:
        params = replace(params, stop_token_ids=[*params.stop_token_ids, *infill.end_ids])
    special, limit = completion.add_special_tokens and not infill, _token_limit(model, options)
    group = groups.get(options, params, markers)
    requests, prompts = [], []
    for given in completion.prompts:
        ids: Sequence[int]
        images: Sequence[PlacedImage] = ()
        if completion.images:
            text = None
            ids, images = expand_markers(
                model, given, completion.images, add_special_tokens=special, limit=limit
            )
        elif isinstance(given, str):
            text, ids = given, tokenizer.encode(given, add_special_tokens=special, limit=limit)
        else:
            text, ids = None, given
        if infill:  # Only the prefix may be cut, or the markers would go.
            ids = infill.wrap(_truncate(model, options, ids, (), infill.added_tokens)[0])
        heal = text is not None and not infill and params.max_tokens != 0
        with infill.blame_suffix(len(ids)) if infill else nullcontext():
            request = group.check(*_truncate(model, options, ids, images), heal=heal)
        healed = request.grammar.healed.decode() if request.grammar else ""
        echo = ""
        if completion.echo:
            uncut = len(request.prompt) + bool(healed) == len(ids)
            echo = text if text is not None and uncut else tokenizer.decode(request.prompt) + healed
        suffix = "" if infill else completion.suffix
        requests.append(request)
        prompts.append(
            PreparedPrompt(token_ids=request.prompt, echo=echo, healed=healed, suffix=suffix)
        )
    return Generation(model, options, requests, prompts, warnings=warnings)


def _with_structural_tag(
    model: LoadedModel, options: GenerationOptions, markers: ReplyMarkers | None
) -> tuple[SamplingParams, ReplyMarkers | None]:
    """The tag becomes the constraint, and the special tokens that it spells stay in the text."""
    if options.structural_tag is None:
        return options.params, markers
    from skipstone.frontend.constraints.structural_tags import tag_constraint

    try:
        constraint, shown_ids = tag_constraint(options.structural_tag, model.tokenizer)
    except RequestError as error:
        raise RequestError(str(error), "constraint") from None
    if shown_ids:
        markers = markers or ReplyMarkers()
        markers = replace(markers, shown_ids=markers.shown_ids | shown_ids)
    return replace(options.params, constraint=constraint), markers


def _relaxed(
    model: LoadedModel, options: GenerationOptions, params: SamplingParams
) -> tuple[SamplingParams, Sequence[str]]:
    """With as much of the reply's schema as can be enforced, if the request allows that."""
    if not (options.relax_format and params.constraint and params.constraint.json is not None):
        return params, []
    from skipstone.frontend.constraints.answers import relax_answer

    constraint, warnings = relax_answer(model, params.constraint, options.cache_salt)
    return replace(params, constraint=constraint), warnings


def _token_limit(model: LoadedModel, options: GenerationOptions) -> int | None:
    """The length past which a prompt will be refused, and so need not be tokenized."""
    return model.max_model_len if options.truncate_prompt_tokens is None else None


def _truncate(
    model: LoadedModel,
    options: GenerationOptions,
    prompt: Sequence[int],
    images: Sequence[PlacedImage],
    reserved: int = 0,
) -> tuple[Sequence[int], Sequence[PlacedImage]]:
    """`reserved` counts the tokens that will be added to the prompt, and may not be cut."""
    if (limit := options.truncate_prompt_tokens) is None:
        return prompt, images
    if limit == -1:
        # A `max_tokens` that fills the context means no limit, rather than no prompt.
        max_tokens = options.params.max_tokens
        fits = max_tokens is not None and 0 <= max_tokens < model.max_model_len
        limit = model.max_model_len - ((max_tokens or 0) if fits else 1)
    if limit < reserved:
        raise RequestError(
            "The `suffix` alone is longer than `truncate_prompt_tokens` allows. Shorten it.",
            "suffix",
        )
    kept = min(len(prompt), limit - reserved)
    start = 0 if options.truncation_side == "right" else len(prompt) - kept
    part, images = cut_between_images(images, start, start + kept)
    return prompt[part], images
