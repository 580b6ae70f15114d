"""A server that gives the answers that a test has lined up."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def events(*values, done=True):
    lines = [json.dumps(value, ensure_ascii=False) for value in values] + ["[DONE]"] * done
    return "".join(f"data: {line}\n\n" for line in lines).encode()


def delta(finish_reason=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish_reason}]}


HELLO = events(delta(content="Hel"), delta("stop", content="lo"))


class ScriptedServer(ThreadingHTTPServer):
    """An answer is a body, (status, body[, headers]) or a function of the handler.

    The last one repeats.
    """

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answers = [HELLO]
        self.seen = []  # (path, headers, body)
        self.closing = threading.Event()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, {"data": [{"id": "first"}, {"id": "second"}]})

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers, self.body))
        answers = self.server.answers
        answer = answers.pop(0) if len(answers) > 1 else answers[0]
        with contextlib.suppress(ConnectionError):
            if callable(answer):
                answer(self)
            else:
                self.answer(*(answer if isinstance(answer, tuple) else (200, answer)))

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for name, value in dict(headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *_):
        pass


def silence(handler):
    handler.server.closing.wait()


def trickle(handler):
    handler.answer(200, b"")
    while not handler.server.closing.wait(0.01):
        handler.wfile.write(b": still here\n\n")
