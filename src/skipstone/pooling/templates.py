"""Texts that reach a decoder inside a prompt: a reranker's question, or a chat template."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import TypeAlias

from skipstone.chat.template import ChatTemplate
from skipstone.checkpoint.sentence.pipeline import MessageForm, Pipeline
from skipstone.errors import ModelError, RequestError
from skipstone.pooling.base import TokenizedText
from skipstone.pooling.tokenizing import Limit, TextError, TextTokenizer
from skipstone.text.tokenizer import common_prefix_length

# From a prompt or instruction, which may be empty, and a text or a pair, to what is tokenized.
Template: TypeAlias = Callable[[str, Sequence[str]], str]

# The prompt that Qwen3-Reranker was trained on. Its first releases have it in no file.
_QWEN_OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n"
)
_QWEN_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_QWEN_CLOSING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_ROLES = {1: ("user",), 2: ("query", "document")}


def choose_template(folder: Path, pipeline: Pipeline, *, qwen_reranker: bool) -> Template | None:
    """None if texts go to the tokenizer as they are."""
    form, scores = pipeline.messages, pipeline.task == "score"
    if form is None and (pipeline.from_modules or not scores):
        return None
    chat = ChatTemplate.load(folder)
    if chat and (not scores or _takes_pairs(chat, form)):
        chat.compile()
        return partial(_render_chat, chat, form or MessageForm())
    if qwen_reranker:
        return _render_qwen
    if form:
        roles = " with the roles query and document" * scores
        raise ModelError(
            f"The settings in {folder} pass texts through a chat template, but it has none{roles}. "
            "Download the model again."
        )
    return None


def _takes_pairs(chat: ChatTemplate, form: MessageForm | None) -> bool:
    """A model that was saved with a template was trained with it, even one that shows any role."""
    if chat.quotes("query") and chat.quotes("document"):
        return True
    if form is None:
        return False
    pair = ("first-of-the-pair", "second-of-the-pair")
    try:
        rendered = _render_chat(chat, form, "", pair)
    except RequestError:
        return False
    return all(text in rendered for text in pair)


def tokenize_rendered(
    tokenizer: TextTokenizer,
    template: Template,
    prompt: str,
    items: Sequence[Sequence[str]],
    limit: Limit,
) -> list[TokenizedText]:
    """A cut spares the template's ending, since the model answers from its last token."""
    clip = cache(partial(tokenizer.clip, limit=limit))
    clipped = [list(map(clip, item)) for item in items]
    encoded = tokenizer.encode_lazily(template(prompt, item) for item in clipped)
    frames: dict[tuple[str, ...], tuple[list[int], list[int]]] = {}
    results = []
    for index, (item, parts, ids) in enumerate(zip(items, clipped, encoded, strict=True)):
        whole = list(map(len, item)) == list(map(len, parts))
        limit.check(index, len(ids) if whole else min(len(ids), limit.tokens + 1), whole)
        if (others := tuple(parts[:-1])) not in frames:
            frames[others] = _frame(tokenizer, template, prompt, others)
        opening, closing = frames[others]
        shared = common_prefix_length(opening, ids)
        if len(ids) > limit.tokens:
            room, body = limit.room_beside(len(closing)), ids[: len(ids) - len(closing)]
            if others and shared >= room:  # Every document would get the same score.
                raise TextError(
                    limit.param,
                    index,
                    f"has {shared + len(closing)} tokens without its document, which leaves no "
                    f"room for that in a length of {limit.tokens}. Shorten the query.",
                )
            shared = min(shared, room)
            ids = body[:shared] + limit.keep(body[shared:], room - shared) + closing
        results.append(TokenizedText(ids, shared_tokens=shared))
    return results


def _frame(
    tokenizer: TextTokenizer, template: Template, prompt: str, others: Sequence[str]
) -> tuple[list[int], list[int]]:
    """The tokens before and after the last text: those that two different texts have in common."""
    one, other = tokenizer.encode([template(prompt, [*others, text]) for text in ("a", "0 0")])
    before, after = common_prefix_length(one, other), common_prefix_length(one[::-1], other[::-1])
    return one[:before], one[max(before, len(one) - after) :]


def _render_chat(chat: ChatTemplate, form: MessageForm, prompt: str, texts: Sequence[str]) -> str:
    turns = [("system", prompt)] * bool(prompt) + list(zip(_ROLES[len(texts)], texts, strict=True))
    messages = [
        {"role": role, "content": [{"type": "text", "text": text}] if form.structured else text}
        for role, text in turns
    ]
    return chat.render(messages, **{"add_generation_prompt": False, **form.variables})


def _render_qwen(instruction: str, texts: Sequence[str]) -> str:
    query, document = texts
    if query.startswith(_QWEN_OPENING):  # Programs written for vLLM add the prompt themselves.
        return query + document
    question = f"<Instruct>: {instruction or _QWEN_INSTRUCTION}\n<Query>: {query}\n"
    return f"{_QWEN_OPENING}{question}<Document>: {document}{_QWEN_CLOSING}"
