"""`/openapi.json` and `/docs`. Their builders are imported on first use, for a quick start-up."""

import asyncio
from collections.abc import Sequence

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import BaseRoute

from skipstone.protocols.wire import Json
from skipstone.server.http.responses import JsonResponse
from skipstone.server.http.routing import Endpoint

_CSP_HEADERS = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'"}


async def openapi(http: Request) -> Response:
    """Describe every route, in OpenAPI 3.1."""
    return JsonResponse(await asyncio.to_thread(_document, http.app.routes))


async def docs(http: Request) -> Response:
    """Show that description as a page, which loads nothing else."""
    return HTMLResponse(await asyncio.to_thread(_page, http.app.routes), headers=_CSP_HEADERS)


def _document(routes: Sequence[BaseRoute]) -> Json:
    from skipstone.server.docs.openapi import describe

    return describe([route for route in routes if isinstance(route, Endpoint)])


def _page(routes: Sequence[BaseRoute]) -> str:
    from skipstone.server.docs.page import render

    return render(_document(routes))


ROUTES = [
    Endpoint("/openapi.json", openapi),
    Endpoint("/docs", docs, media_type="text/html"),
]
