"""Parses a request's JSON body into a typed struct."""

import codecs
import logging
import re
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec

from skipstone.datafiles.json_limits import check_json_limits
from skipstone.errors import RequestError
from skipstone.frontend.errors import rename_fields

logger = logging.getLogger(__name__)

# Tokenizing takes over 100 times a text's size in memory, so larger bodies run one at a time.
LARGE_BODY_BYTES = 64 * 1024
_NAMED_FIELDS = 16  # Unknown fields of one request, so that a body cannot flood the log.
_HIGH, _LOW = rb"u[dD][89abAB][0-9a-fA-F]{2}", rb"u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(rb"\\(?:%b(?!\\%b)|(?<!\\%b\\)%b)" % (_HIGH, _LOW, _HIGH, _LOW))


class Body(msgspec.Struct, kw_only=True, dict=True):
    """The base of request bodies. Null means unset. Unknown fields are skipped, with a warning."""

    # Fields of the API that would change the reply, and so are refused rather than skipped. Each
    # lists its neutral values, which some clients always send.
    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    # Fields of the API that have no bearing on the reply.
    IGNORED: ClassVar[frozenset[str]] = frozenset()
    # Whether its messages may have images, which a server then lets it be larger for.
    TAKES_IMAGES: ClassVar[bool] = False
    # A request that works, for the OpenAPI document.
    EXAMPLE: ClassVar[Mapping[str, Any]] = {}

    @classmethod
    def translate(cls, fields: dict[str, Any]) -> dict[str, str]:
        """Rewrite other spellings of this body's fields in place, and return the client's names."""
        return {}

    @cached_property
    def spellings(self) -> dict[str, str]:
        """What `translate` returned, so that errors can name a field as the client did."""
        return {}

    @cached_property
    def warnings(self) -> list[str]:
        """What the request asks for and will not get. A parser appends to it."""
        return []


BodyT = TypeVar("BodyT", bound=Body)


def doc(description: str, **schema: Any) -> msgspec.Meta:
    """What the OpenAPI document says of a field. It checks nothing."""
    return msgspec.Meta(description=description, extra_json_schema=schema or None)


ModelName = Annotated[str | None, doc("A name from `/v1/models`; by default, the first.")]


def parse_body(raw: bytes, kind: type[BodyT]) -> BodyT:
    check_json_limits(raw)
    mended, halves = _replace_lone_surrogates(raw)
    fields = _parse_object(mended)
    spellings, unknown = kind.translate(fields), []
    for name in sorted(fields.keys() - kind.__struct_fields__ - kind.IGNORED):
        if name not in kind.UNSUPPORTED:
            unknown.append(name)
        elif fields[name] not in kind.UNSUPPORTED[name]:
            raise unsupported(name)
    for name in unknown[:_NAMED_FIELDS]:
        _log_once(name[:64])
    try:
        # Not strict, as clients of other servers get away with 16.0 or "16" for a count.
        body = msgspec.convert(fields, kind, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        with rename_fields(spellings):
            raise _explain(error, spellings) from None
    body.spellings.update(spellings)
    if halves:
        body.warnings.append("Half of a surrogate pair in the request was replaced by U+FFFD.")
    if unknown:
        names = ", ".join(f"`{name[:64]}`" for name in unknown[:_NAMED_FIELDS])
        more = " and others" if len(unknown) > _NAMED_FIELDS else ""
        body.warnings.append(f"This server ignored {names}{more}.")
    return body


def unsupported(name: str) -> RequestError:
    return RequestError(
        f"This server cannot honour `{name}` as given. Leave it out of the request.", name
    )


def _replace_lone_surrogates(raw: bytes) -> tuple[bytes, int]:
    """A JavaScript agent that cuts a text inside an emoji sends half of it in every later turn."""
    # With escaped backslashes out of the way, each backslash that is left starts an escape.
    mended, count = _LONE_SURROGATE.subn(rb"\\ufffd", raw.replace(b"\\\\", b"\\u005c"))
    return (mended if count else raw), count


def _parse_object(raw: bytes) -> dict[str, Any]:
    try:
        # It also refuses NaN, which the standard library lets through.
        value = msgspec.json.decode(raw.removeprefix(codecs.BOM_UTF8))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(
            f"The body is not valid JSON ({error}). Send one object in UTF-8, without NaN or "
            "Infinity."
        ) from None
    if not isinstance(value, dict):
        raise RequestError("The body must be a JSON object that holds the request's fields.")
    return {name: field for name, field in value.items() if field is not None}


@lru_cache(maxsize=256)
def _log_once(name: str) -> None:
    logger.warning("Ignoring the unknown request field %a.", name)


def _explain(error: msgspec.ValidationError, spellings: Mapping[str, str]) -> RequestError:
    if isinstance(error.__cause__, RequestError):  # From a body's `__post_init__`.
        return error.__cause__
    # The library names the field only in its text: "Expected `str`, got `int` - at `$.stop[0]`".
    if found := re.fullmatch(r"(.+) - at (?:`key` in )?`\$\.((\w+).*)`", str(error)):
        reason, path, name = found.groups()
        if path.startswith(f"{name}["):  # `rename_fields` leaves the name of a list's item alone.
            path = spellings.get(name, name) + path.removeprefix(name)
        return RequestError(f"`{path}` is invalid. {reason[:200]}.", name)
    if found := re.search(r"missing required field `(\w+)`", str(error)):
        return RequestError(f"The request has no `{found[1]}`, which is required.", found[1])
    return RequestError(f"The request is invalid. {error}.")
