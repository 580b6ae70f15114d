"""Reading a request's JSON body into a typed model."""

import codecs
import logging
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import from_json
from starlette.requests import Request

from skipstone.errors import RequestError

logger = logging.getLogger(__name__)

_LOGGED_FIELDS = 8  # Of one request, so that a body cannot flood the log.


class Body(BaseModel):
    """The base of request bodies. Null means unset, and unknown fields are logged and skipped."""

    # A validator is built when its route is first used, which keeps it out of start-up.
    model_config = ConfigDict(defer_build=True, allow_inf_nan=False, protected_namespaces=())

    # Fields of the API that would change the reply, and so may not be skipped. Each has the values
    # that ask for nothing, which some clients always send.
    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    # Fields of the API that have no bearing on the reply.
    HARMLESS: ClassVar[frozenset[str]] = frozenset()


BodyT = TypeVar("BodyT", bound=Body)


async def read_body(request: Request, model: type[BodyT]) -> BodyT:
    """Any content type will do, because `curl -d` calls its JSON a form."""
    fields = _parse_object(await request.body())
    unknown = []
    for name in sorted(fields.keys() - model.model_fields.keys() - model.HARMLESS):
        if name not in model.UNSUPPORTED:
            unknown.append(name)
        elif fields[name] not in model.UNSUPPORTED[name]:
            raise unsupported(name)
    for name in unknown[:_LOGGED_FIELDS]:
        _log_once(name[:64])
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise _explain(error) from None


def unsupported(name: str) -> RequestError:
    return RequestError(
        f"This server cannot honour `{name}` as given. Leave it out of the request.", name
    )


def _parse_object(raw: bytes) -> dict[str, Any]:
    try:
        # This parser also refuses lone surrogates and nesting deep enough to exhaust the stack.
        value = from_json(raw.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(
            f"The body is not valid JSON: {error}. Send one object in UTF-8, without NaN or "
            "Infinity."
        ) from None
    if not isinstance(value, dict):
        raise RequestError("The body must be a JSON object that holds the request's fields.")
    return {name: field for name, field in value.items() if field is not None}


@lru_cache(maxsize=256)
def _log_once(name: str) -> None:
    logger.warning("Ignoring the unknown request field %a.", name)


def _explain(error: ValidationError) -> RequestError:
    first = error.errors(include_url=False, include_input=False)[0]
    name, *inside = first["loc"]
    if first["type"] == "missing" and not inside:
        return RequestError(f"The request has no `{name}`, which is required.", str(name))
    steps = (step for step in inside if step != "[key]")
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:64]}" for step in steps)
    reason = first["msg"].removeprefix("Value error, ")
    return RequestError(f"`{name}{path}` is invalid: {reason[0].lower()}{reason[1:]}.", str(name))
