"""The request fields that ask for a constraint, in OpenAI's and vLLM's spellings."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from skipstone.errors import RequestError
from skipstone.server.constraints.schemas import closed, rewritten
from skipstone.server.http.body import Body, doc
from skipstone.text.tokenizer import Tokenizer
from skipstone.types import Constraint

_Schema = dict[str, Any] | str | bool


class Guide(NamedTuple):
    """A constraint, with what the server must remember of where it came from."""

    constraint: Constraint
    field: str  # To blame if it does not compile.
    shown_ids: frozenset[int] = frozenset()  # The special tokens that it spells out.
    warnings: tuple[str, ...] = ()


class JsonSchemaFormat(Body):
    schema: Annotated[_Schema, doc("A JSON Schema. It is enforced with or without `strict`.")]


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: JsonSchemaFormat | None = None
    schema: Annotated[_Schema | None, doc("The schema, where it is not nested.")] = None
    structures: Annotated[list[Any] | None, doc("A structural tag's, in its older form.")] = None
    triggers: Annotated[list[Any] | None, doc("What starts each of `structures`.")] = None
    format: Annotated[dict[str, Any] | None, doc("A structural tag, in its newer form.")] = None

    def asked(self, field: str) -> Iterator[tuple[str, str, Any]]:
        schema = self.json_schema.schema if self.json_schema else self.schema
        if self.type == "structural_tag":
            parts = {name: getattr(self, name) for name in ("structures", "triggers", "format")}
            yield field, "structural_tag", parts
        elif self.type == "json_schema" and schema is None:
            raise RequestError(f'`{field}` has the type "json_schema", so add a `schema`.', field)
        elif self.type != "text":
            yield field, "json", {"type": "object"} if schema is None else schema


# A misspelt key would leave the reply free, so here it is not skipped.
class StructuredOutputs(Body, forbid_unknown_fields=True):
    json: Annotated[_Schema | None, doc("A JSON Schema, as an object or as text.")] = None
    regex: Annotated[str | None, doc("A pattern for the whole reply.")] = None
    choice: Annotated[list[str] | None, doc("The reply is one of these.")] = None
    grammar: Annotated[str | None, doc("Lark or GBNF.")] = None
    json_object: Annotated[bool | None, doc("The reply is any JSON object.")] = None
    structural_tag: Annotated[str | dict[str, Any] | None, doc("Forms within free text.")] = None
    whitespace_pattern: Annotated[str | None, doc("A regex for JSON's spacing.")] = None
    disable_any_whitespace: Annotated[bool | None, doc("Write JSON with no spacing.")] = None
    disable_additional_properties: Annotated[
        bool | None, doc("An object that lists its `properties` has no others.")
    ] = None
    disable_fallback: Annotated[bool | None, doc("No effect.")] = None


class ConstrainedBody(Body, kw_only=True):
    response_format: Annotated[ResponseFormat | None, doc("The form of the reply.")] = None
    structured_outputs: Annotated[StructuredOutputs | None, doc("The form, as in vLLM.")] = None
    guided_json: Annotated[_Schema | None, doc("As `structured_outputs.json`.")] = None
    guided_regex: Annotated[str | None, doc("As `structured_outputs.regex`.")] = None
    guided_choice: Annotated[list[str] | None, doc("As `structured_outputs.choice`.")] = None
    guided_grammar: Annotated[str | None, doc("As `structured_outputs.grammar`.")] = None
    guided_whitespace_pattern: Annotated[
        str | None, doc("As `structured_outputs.whitespace_pattern`.")
    ] = None
    structural_tag: Annotated[
        str | dict[str, Any] | None, doc("As `structured_outputs.structural_tag`.")
    ] = None

    HARMLESS: ClassVar[frozenset[str]] = frozenset({"guided_decoding_backend"})

    def asked(self) -> Iterator[tuple[str, str, Any]]:
        """Each form that the request asks for, as its field, its kind and its value."""
        options = self.structured_outputs or StructuredOutputs()
        if self.response_format:
            yield from self.response_format.asked("response_format")
        if options.json_object:
            yield "structured_outputs", "json", {"type": "object"}
        for kind in ("json", "regex", "choice", "grammar", "structural_tag"):
            older = kind if kind == "structural_tag" else f"guided_{kind}"
            given = {"structured_outputs": getattr(options, kind), older: getattr(self, older)}
            yield from ((field, kind, value) for field, value in given.items() if value is not None)

    def guide(self, tokenizer: Tokenizer) -> Guide | None:
        if not (asked := list(self.asked())):
            return None
        field, kind, value = asked[0]
        for other, *form in asked[1:]:
            if form != [kind, value]:  # guidance sends one grammar under two names.
                both = f"`{field}` asks" if other == field else f"`{field}` and `{other}` ask"
                raise RequestError(f"{both} for two different forms. Send only one.", other)
        try:
            if kind == "structural_tag":
                from skipstone.server.constraints.structural import tag_guide

                return tag_guide(value, field, tokenizer)
            constraint = Constraint(**{kind: value})
            return Guide(self._with_options(constraint) if kind == "json" else constraint, field)
        except RequestError as error:
            raise RequestError(str(error), field) from None

    def _with_options(self, constraint: Constraint) -> Constraint:
        options, schema = self.structured_outputs or StructuredOutputs(), constraint.json
        if options.disable_additional_properties:
            from skipstone.grammar.schema import plain_schema

            schema = rewritten(plain_schema(schema), closed)
        spaces = (
            "" if options.disable_any_whitespace else options.whitespace_pattern,
            self.guided_whitespace_pattern,
        )
        space = next((each for each in spaces if each is not None), None)
        return replace(constraint, json=schema, whitespace_pattern=space)
