"""`/`: a chat page, which can also show where each of a reply's tokens came from."""

import asyncio
import base64
import hashlib
from functools import cache

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from skipstone.server.http.routing import Endpoint

# Joined in this order into one module, so each file sees the others' top-level names.
_SCRIPTS = (
    *("vendor/marked-18.4.5/marked.umd.js", "vendor/dompurify-3.5.2/purify.min.js"),
    *("dom.js", "api.js", "storage.js", "markdown.js", "examples.js", "trace.js", "tokens.js"),
    *("request.js", "notices.js", "models.js", "fields.js", "images.js", "messages.js"),
    *("chat.js", "tabs.js", "main.js"),
)
# Trusted types make the browser refuse any text as markup, unless DOMPurify is parsing it.
_POLICY = (
    "default-src 'none'; script-src {script}; style-src {style}; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types dompurify"
)


async def playground(http: Request) -> Response:
    """Show the playground. The page needs no API key, and asks for one if the server does."""
    page, policy = await asyncio.to_thread(_assemble)
    headers = {"Content-Security-Policy": policy, "X-Content-Type-Options": "nosniff"}
    return HTMLResponse(page, headers=headers)


@cache
def _assemble() -> tuple[str, str]:
    """One document, so that the policy can name its only script and style by their digests."""
    from importlib.resources import files

    def read(*names: str) -> str:
        folder = files("skipstone.server") / "playground"
        return "\n".join((folder / name).read_text("utf-8") for name in names)

    page, digests = read("index.html"), {}
    for tag, text in {"style": read("style.css"), "script": read(*_SCRIPTS)}.items():
        page = page.replace(f"</{tag}>", f"{text}</{tag}>", 1)
        digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
        digests[tag] = f"'sha256-{digest}'"
    return page, _POLICY.format(**digests)


ROUTES = [Endpoint("/", playground, media_type="text/html")]
