"""A real uvicorn on loopback, and the `openai` package reading its replies as an app would."""

import asyncio
import json
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

import httpx
import openai

from skipstone.server.app import create_app
from skipstone.server.http import listener
from skipstone.server.http.runner import HttpServer
from skipstone.server.pool.models import ModelPool
from skipstone.server.settings import ServerSettings

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
APPLE = 11977  # " apple", to SmolLM2.


def force(token_id):
    return {"temperature": 0, "logit_bias": {str(token_id): 100}}


def user(content):
    return [{"role": "user", "content": content}]


def submitted_to(model):
    """A list that gains each request that the model is given."""
    seen, submit = [], model.submit
    model.submit = lambda *args, **options: seen.append(args[0]) or submit(*args, **options)
    return seen


def wait_until(condition):
    """The limit only turns a hang into a failure."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


@dataclass
class Answer:
    """One choice, the same whether or not it was streamed."""

    pieces: list = field(default_factory=list)
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)  # One object a chunk.
    finish_reason: str | None = None
    stop_reason: object = None
    usage: object = None

    @property
    def text(self):
        return "".join(self.pieces)

    def joined(self, name):
        return [entry for chunk in self.logprobs for entry in getattr(chunk, name)]


class Server:
    def __init__(self, model, sock):
        self.model = model
        self.address = sock.getsockname()
        local = {"trust_env": False, "verify": False}  # Certificates are slow to load.
        self.http = httpx.Client(base_url=listener.url_of(sock), timeout=120, **local)
        self.openai = openai.OpenAI(
            base_url=f"{listener.url_of(sock)}/v1",
            api_key="none",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(**local),
        )

    def create(self, prompt=None, *, messages=None, stream=False, **fields):
        shared = {"model": self.model.name, "stream": stream, "extra_body": fields}
        if messages is None:
            return self.openai.completions.create(prompt=prompt, **shared)
        return self.openai.chat.completions.create(messages=messages, **shared)

    def ask_all(self, prompt=None, *, stream=False, **fields):
        reply = self.create(prompt, stream=stream, **fields)
        answers, usage = {}, None
        for chunk in reply if stream else [reply]:
            usage = chunk.usage or usage
            for choice in chunk.choices:
                answer = answers.setdefault(choice.index, Answer())
                assert answer.finish_reason is None, "a chunk follows the choice's end"
                if "messages" in fields:
                    answer.pieces.append((choice.delta if stream else choice.message).content or "")
                else:
                    answer.pieces.append(choice.text)
                answer.token_ids += getattr(choice, "token_ids", [])
                answer.logprobs += [choice.logprobs] if choice.logprobs else []
                answer.finish_reason = choice.finish_reason
                answer.stop_reason = getattr(choice, "stop_reason", None)
        for answer in answers.values():
            answer.usage = usage
        return [answers[index] for index in range(len(answers))]

    def ask(self, prompt=None, **fields):
        (answer,) = self.ask_all(prompt, **fields)
        return answer

    def events(self, path, **body):
        """A stream's events as they are on the wire, less the one `[DONE]` that must end it."""
        response = self.http.post(path, json={**body, "stream": True})
        assert response.status_code == 200, response.text
        assert response.headers["content-type"].startswith("text/event-stream")
        *lines, done = [line for line in response.text.splitlines() if line[:1] not in ("", ":")]
        assert done == "data: [DONE]"
        assert all(line.startswith("data: ") for line in lines)
        return [strict_json(line.removeprefix("data: ")) for line in lines]

    def refusal(self, path, body, status=400):
        return error_of(self.http.post(path, json=body), status)


def error_of(response, status):
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/json"
    body = strict_json(response.text)
    assert body["error"].keys() == {"message", "type", "param", "code"}
    assert body["detail"] == body["error"]["message"]
    return body["error"]


class _PromptlyStoppingServer(HttpServer):
    async def shutdown(self, sockets=None):
        """uvicorn's own sleeps for 0.1 s, which hundreds of tests would each wait for."""
        for server in self.servers:
            server.close()
        await asyncio.sleep(0.001)  # A connection that was just accepted is not listed yet.
        while self.server_state.connections or self.server_state.tasks:
            for connection in list(self.server_state.connections):
                connection.transport.abort()  # A test may leave a request open.
            await asyncio.sleep(0.001)


@contextmanager
def serving(model, settings=None, others=(), **serving_options):
    settings = settings or ServerSettings()
    served = ModelPool(model, **serving_options)
    for other in others:
        served.add_resident(other)
    with closing(served), listener.claim("127.0.0.1", 0) as sock:
        listener.listen(sock)
        http_server = _PromptlyStoppingServer(create_app(served, settings), settings)
        loop = asyncio.new_event_loop()
        server = Server(model, sock)
        thread = threading.Thread(target=loop.run_until_complete, args=[http_server.serve([sock])])
        thread.start()
        try:
            with server.http, server.openai:
                yield server
        finally:
            loop.call_soon_threadsafe(http_server.stop)
            thread.join()
            loop.close()
