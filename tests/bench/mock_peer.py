"""A small OpenAI-compatible server that logs its requests. As a script, it takes a port."""

import json
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class MockPeer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, port=0, log=None):
        super().__init__(("127.0.0.1", port), Handler)
        self.log = [] if log is None else log
        self.status = 200
        self.usage = {}  # Overrides the true counts.
        self.raw_reply = None
        self.count_tokens = None  # With this, it takes only text, as transformers does.

    @property
    def url(self):
        return f"http://127.0.0.1:{self.server_port}"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.path == "/v1/models" else 404)
        self.end_headers()
        self.wfile.write(b'{"data": [{"id": "mock"}]}')

    def do_POST(self):
        peer = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        peer.log.append((peer, body))
        refused = peer.count_tokens and "ignore_eos" in body
        self.send_response(422 if refused else peer.status)
        self.end_headers()
        if refused:
            self.wfile.write(b'{"detail": "Unexpected fields in the request"}')
            return
        if peer.raw_reply is not None:
            self.wfile.write(peer.raw_reply)
            return
        for _ in range(body["max_tokens"]):
            self.send_event({"choices": [{"text": " word"}]})
            time.sleep(0.002)
        count = peer.count_tokens or len
        usage = {"prompt_tokens": count(body["prompt"]), "completion_tokens": body["max_tokens"]}
        self.send_event({"choices": [], "usage": usage | peer.usage})
        self.wfile.write(b"data: [DONE]\r\n\r\n")

    def send_event(self, event):
        line = f"data: {json.dumps(event)}\r\n\r\n".encode()
        self.wfile.write(line[:9])  # A line may straddle two packets.
        self.wfile.write(line[9:])

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    MockPeer(int(sys.argv[1])).serve_forever()
