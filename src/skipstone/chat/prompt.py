"""A conversation as the token ids of a prompt."""

from collections.abc import Mapping, Sequence
from typing import Any

from skipstone.chat.messages import normalize_messages
from skipstone.chat.template import ChatTemplate
from skipstone.errors import RequestError
from skipstone.text.tokenizer import Tokenizer


def encode_chat(
    template: ChatTemplate | None,
    tokenizer: Tokenizer,
    messages: Sequence[Mapping[str, Any]],
    /,
    *,
    add_generation_prompt: bool = True,
    **template_kwargs: Any,
) -> list[int]:
    if template is None:
        raise RequestError(
            "This model has no chat template, so it cannot read messages. "
            "Send a plain prompt as a completion, or use an instruction-tuned model.",
            "messages",
        )
    text = template.render(
        normalize_messages(messages, template),
        add_generation_prompt=add_generation_prompt,
        **template_kwargs,
    )
    # The template writes the BOS token if the model wants one; a second would hurt the replies.
    return tokenizer.encode(text, add_special_tokens=False)
