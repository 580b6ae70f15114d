"""`/v1/chat/completions`: answer a conversation, through the model's chat template."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from skipstone.errors import RequestError
from skipstone.frontend.events import (
    CallArguments,
    CallStarted,
    Content,
    Finished,
    Reasoning,
    Update,
)
from skipstone.frontend.generation import Generation
from skipstone.frontend.request import ChatRequest, GenerationOptions
from skipstone.frontend.summary import Summary
from skipstone.protocols.body import doc
from skipstone.protocols.openai import tokens
from skipstone.protocols.openai.chunks import ChunkRenderer
from skipstone.protocols.openai.fields import ConversationFields
from skipstone.protocols.openai.replies import TokenCounts
from skipstone.protocols.wire import Json
from skipstone.types import SamplingParams


class ChatBody(ConversationFields, kw_only=True):
    messages: Annotated[list[Any], doc("Objects with a `role` and a `content`.")]
    max_completion_tokens: Annotated[int | None, doc("Wins over `max_tokens`.")] = None
    logprobs: Annotated[bool, doc("Give each token's log-probability.")] = False
    top_logprobs: Annotated[int, doc("How many alternatives to list beside each.")] = 0
    reasoning_effort: Annotated[
        str | None, doc('For the template. "none" turns `enable_thinking` off, and the rest on.')
    ] = None
    add_generation_prompt: Annotated[
        bool | None, doc("Open the assistant's turn. True, unless a message is continued.")
    ] = None
    continue_final_message: Annotated[bool, doc("Leave the last message open.")] = False
    add_special_tokens: Annotated[bool, doc("Add the tokenizer's BOS to the template's.")] = False
    documents: Annotated[list[Any] | None, doc("For templates that take documents.")] = None
    echo: Annotated[bool, doc("Start the reply with the message that it continues.")] = False

    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **ConversationFields.UNSUPPORTED,
        "audio": (),
        "chat_template": (),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "modalities": (["text"],),
        "web_search_options": (),
    }
    EXAMPLE: ClassVar[Mapping[str, Any]] = {
        "messages": [{"role": "user", "content": "What is the capital of France?"}],
        "max_tokens": 16,
    }
    ID_PREFIX: ClassVar[str] = "chatcmpl"

    def to_request(self) -> ChatRequest:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` set to true.", "top_logprobs")
        names, max_tokens = {"prompt": "messages", "logprobs": "top_logprobs"}, self.max_tokens
        if self.max_completion_tokens is not None:
            names["max_tokens"], max_tokens = "max_completion_tokens", self.max_completion_tokens
        logprobs = self.top_logprobs if self.logprobs else None
        return self._request(self.options(names, max_tokens=max_tokens, logprobs=logprobs))

    def to_render_request(self) -> ChatRequest:
        """Only the fields that decide the prompt's tokens, so that no other can be refused."""
        options = GenerationOptions(
            params=SamplingParams(max_tokens=self.max_completion_tokens or self.max_tokens),
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
        )
        return self._request(options)

    def renderer(self, generation: Generation, reply_id: str) -> "_ChatRenderer":
        return _ChatRenderer(self, generation, reply_id)

    def _request(self, options: GenerationOptions) -> ChatRequest:
        return replace(
            self.chat_request(self.messages, self.tools, self.reasoning_effort, options),
            documents=self.documents,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            add_special_tokens=self.add_special_tokens,
            echo=self.echo,
        )


class _ChatRenderer(ChunkRenderer):
    chunk_object = "chat.completion.chunk"
    reply_object = "chat.completion"

    def __init__(self, body: ChatBody, generation: Generation, reply_id: str) -> None:
        super().__init__(generation, reply_id, body.include_usage)
        self._body = body
        self._described_prompt = False

    def chunks(self, update: Update) -> list[Json]:
        def chunk(message: Json, **fields: Any) -> Json:
            blank = {"index": update.index, "delta": message, "logprobs": None}
            return {"choices": [{**blank, "finish_reason": None, **fields}]}

        chunks, delta = [], update.delta
        if update.is_first:
            # The role is sent with the first token, since clients time the first chunk as TTFT.
            role = chunk({"role": "assistant", "content": update.prompt.echo})
            chunks.append(role | self._describe_prompt(update))
        fields = tokens.annotations(self._tokenizer, delta)
        if self._body.logprobs:
            fields["logprobs"] = tokens.chat_logprobs(self._tokenizer, delta.logprobs or ())
        if self._body.return_token_ids:
            fields["token_ids"] = list(delta.token_ids)
        for message in self._messages(update) or ([{"content": ""}] if fields else []):
            chunks.append(chunk(message, **fields))
            fields = {}
        if update.events and isinstance(end := update.events[-1], Finished):
            chunks.append(chunk({}, finish_reason=end.reason, stop_reason=end.stop_reason))
        return chunks

    def finish_choice(self, summed: Json) -> Json:
        if calls := summed["delta"].get("tool_calls"):
            summed["delta"]["content"] = summed["delta"]["content"] or None
            for call in calls:
                del call["index"]
        return {"message" if key == "delta" else key: value for key, value in summed.items()}

    def usage(self, summary: Summary) -> TokenCounts:
        counts = super().usage(summary)
        counts["completion_tokens_details"] = {"reasoning_tokens": summary.reasoning_tokens}
        return counts

    def _messages(self, update: Update) -> list[Json]:
        """One kind of part to a message, as some clients read only the first kind they find."""
        messages: list[Json] = []
        for event in update.events:
            if isinstance(event, Content):
                messages.append({"content": event.text})
            elif isinstance(event, Reasoning) and self._body.include_reasoning:
                messages.append({"reasoning": event.text, "reasoning_content": event.text})
            elif isinstance(event, CallStarted):
                call = {"index": event.number, "id": event.id, "type": "function"}
                function = {"name": event.name, "arguments": ""}
                messages.append({"tool_calls": [call | {"function": function}]})
            elif isinstance(event, CallArguments):  # They come in the update that starts the call.
                function["arguments"] += event.text
        return messages

    def _describe_prompt(self, update: Update) -> Json:
        """The fields about the prompt, which only the reply's first chunk has."""
        fields: Json = {}
        if self._described_prompt:
            return fields
        self._described_prompt = True
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = update.prompt.token_ids
        if (alternatives := self._body.prompt_logprobs) is not None:
            entries = update.delta.prompt_logprobs or ()
            fields["prompt_logprobs"] = tokens.prompt_logprobs(
                self._tokenizer, entries, alternatives
            )
        return fields
