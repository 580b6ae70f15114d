"""The request fields that ask for a constraint, in OpenAI's and vLLM's spellings."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from skipstone.errors import RequestError
from skipstone.frontend.constraints.schemas import close_object, map_schemas
from skipstone.frontend.request import GenerationOptions
from skipstone.protocols.base import GenerationBody
from skipstone.protocols.body import Body, doc
from skipstone.types import Constraint

_Schema = dict[str, Any] | str | bool
_Strict = Annotated[
    bool | None, doc("Refuse a schema that cannot be enforced whole, rather than warn.")
]


class RequestedFormat(NamedTuple):
    field: str  # The request's field that asks for it.
    kind: str  # A field of `Constraint`, or "structural_tag".
    value: Any
    relaxable: bool = False


class JsonSchemaFormat(Body):
    schema: Annotated[_Schema, doc("A JSON Schema.")]
    strict: _Strict = None


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: JsonSchemaFormat | None = None
    schema: Annotated[_Schema | None, doc("The schema, where it is not nested.")] = None
    strict: _Strict = None
    structures: Annotated[list[Any] | None, doc("A structural tag's, in its older form.")] = None
    triggers: Annotated[list[Any] | None, doc("What starts each of `structures`.")] = None
    format: Annotated[dict[str, Any] | None, doc("A structural tag, in its newer form.")] = None

    def formats(self, field: str) -> Iterator[RequestedFormat]:
        schema = self.json_schema.schema if self.json_schema else self.schema
        if self.type == "structural_tag":
            parts = {name: getattr(self, name) for name in ("structures", "triggers", "format")}
            yield RequestedFormat(field, "structural_tag", parts)
        elif self.type == "json_schema" and schema is None:
            raise RequestError(f'`{field}` has the type "json_schema", so add a `schema`.', field)
        elif self.type != "text":
            strict = self.strict or (self.json_schema and self.json_schema.strict)
            value = {"type": "object"} if schema is None else schema
            yield RequestedFormat(field, "json", value, relaxable=not strict)


# A misspelt key would leave the reply unconstrained, so here it is an error.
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


class ConstraintFields(GenerationBody, kw_only=True):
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

    IGNORED: ClassVar[frozenset[str]] = frozenset({"guided_decoding_backend"})

    def formats(self) -> Iterator[RequestedFormat]:
        options = self.structured_outputs or StructuredOutputs()
        if self.response_format:
            yield from self.response_format.formats("response_format")
        if options.json_object:
            yield RequestedFormat("structured_outputs", "json", {"type": "object"})
        for kind in ("json", "regex", "choice", "grammar", "structural_tag"):
            older = kind if kind == "structural_tag" else f"guided_{kind}"
            given = {"structured_outputs": getattr(options, kind), older: getattr(self, older)}
            for field, value in given.items():
                if value is not None:
                    yield RequestedFormat(field, kind, value)

    def constrain(self, options: GenerationOptions) -> GenerationOptions:
        """Add the format that the request asks for, if any."""
        if not (formats := list(self.formats())):
            return options
        field, kind, value, _ = formats[0]
        for other, *asked, _ in formats[1:]:
            if asked != [kind, value]:  # guidance sends one grammar under two names.
                both = f"`{field}` asks" if other == field else f"`{field}` and `{other}` ask"
                raise RequestError(f"{both} for two different forms. Send only one.", other)
        options = replace(options, field_names={**options.field_names, "constraint": field})
        if kind == "structural_tag":
            return replace(options, structural_tag=value)
        try:
            constraint = self._json(value) if kind == "json" else Constraint(**{kind: value})
        except RequestError as error:
            raise RequestError(str(error), field) from None
        params = replace(options.params, constraint=constraint)
        return replace(options, params=params, relax_format=all(f.relaxable for f in formats))

    def _json(self, schema: Any) -> Constraint:
        options = self.structured_outputs or StructuredOutputs()
        if options.disable_additional_properties:
            from skipstone.grammar.schema import plain_schema

            schema = map_schemas(plain_schema(schema), close_object)
        spaces = (
            "" if options.disable_any_whitespace else options.whitespace_pattern,
            self.guided_whitespace_pattern,
        )
        space = next((each for each in spaces if each is not None), None)
        return Constraint(json=schema, whitespace_pattern=space)
