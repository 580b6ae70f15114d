"""Loading and unloading LoRA adapters while the server runs, by vLLM's routes."""

import asyncio
import logging
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from skipstone.errors import ModelError, OutOfMemoryError
from skipstone.protocols.body import Body, doc
from skipstone.protocols.errors import ApiError
from skipstone.server.http.body import read_body
from skipstone.server.http.exchange import Exchange
from skipstone.server.http.routing import Endpoint
from skipstone.server.pool.adapter_folders import AdapterFolders
from skipstone.server.state import ServerState

logger = logging.getLogger(__name__)

_NO_SNIFFING = {"X-Content-Type-Options": "nosniff"}  # The reply repeats the client's text.


class UnloadAdapterBody(Body, kw_only=True):
    lora_name: Annotated[str, doc("What requests give as `model`.")]

    IGNORED: ClassVar[frozenset[str]] = frozenset({"lora_int_id"})
    EXAMPLE: ClassVar[Mapping[str, Any]] = {"lora_name": "sql"}


class LoadAdapterBody(UnloadAdapterBody, kw_only=True):
    lora_path: Annotated[str, doc("A folder inside one of `--allowed-lora-dirs`.")]
    load_inplace: Annotated[bool, doc("Replace the adapter that has this name.")] = False

    IGNORED: ClassVar[frozenset[str]] = frozenset({"is_3d_lora_weight"})  # The shapes say so.
    EXAMPLE: ClassVar[Mapping[str, Any]] = {"lora_name": "sql", "lora_path": "sql-adapter"}


async def load_lora_adapter(http: Request) -> Response:
    """Load a LoRA adapter, if the operator allows that.

    Requests that are running finish with the adapter that they started with.
    """
    from skipstone.adapted import AdaptedModel, read_adapter

    state = Exchange.of(http.scope).state
    folders, pool = _allowed_folders(state), state.models
    body = await read_body(http, LoadAdapterBody)
    name, base = body.lora_name, pool.resident
    assert base
    # One at a time bounds the memory, and keeps two loads of one name in their order.
    async with state.adapter_lock:
        pool.check_adapter_name(name, may_replace=body.load_inplace)
        if (files := await asyncio.to_thread(folders.find, body.lora_path)) is None:
            raise ApiError(
                404,
                f"There is no adapter at {body.lora_path[:200]!r} in the folders that this server "
                "allows. Name a folder inside them that holds adapter_config.json and "
                "adapter_model.safetensors.",
                param="lora_path",
            )
        source = str(files.config.parent)
        try:
            adapter = await asyncio.to_thread(read_adapter, base, files, source, folders.max_rank)
        except ModelError as error:
            raise ApiError(400, str(error), param="lora_path") from None
        except OutOfMemoryError as error:
            raise ApiError(503, str(error), code="out_of_memory") from None
        pool.add_adapter(AdaptedModel(base, name, adapter), body.lora_path)
    logger.info("Loaded the adapter %a from %a.", name, source)
    return _success(name, "added")


async def unload_lora_adapter(http: Request) -> Response:
    """Unload a LoRA adapter, if the operator allows that. Requests that are running finish."""
    state = Exchange.of(http.scope).state
    _allowed_folders(state)
    name = (await read_body(http, UnloadAdapterBody)).lora_name
    async with state.adapter_lock:
        if state.models.adapters.pop(name, None) is None:
            raise ApiError(
                404,
                f"There is no adapter {name[:200]!r}. /v1/models lists those that are loaded.",
                param="lora_name",
            )
    state.metrics.pop(name, None)  # A trainer may load each of its steps under a new name.
    logger.info("Unloaded the adapter %a.", name)
    return _success(name, "removed")


def _allowed_folders(state: ServerState) -> AdapterFolders:
    if state.settings.adapter_folders is None:
        raise ApiError(
            403,
            "This server does not let requests load or unload adapters. Start it with "
            "--allowed-lora-dirs, or name the adapter in --lora-modules.",
        )
    return state.settings.adapter_folders


def _success(name: str, verb: str) -> Response:
    """Scripts compare this text, so it is vLLM's."""
    text = f"Success: LoRA adapter '{name}' {verb} successfully."
    return PlainTextResponse(text, headers=_NO_SNIFFING)


ROUTES = [
    Endpoint("/v1/load_lora_adapter", load_lora_adapter, LoadAdapterBody, media_type="text/plain"),
    Endpoint(
        "/v1/unload_lora_adapter", unload_lora_adapter, UnloadAdapterBody, media_type="text/plain"
    ),
]
